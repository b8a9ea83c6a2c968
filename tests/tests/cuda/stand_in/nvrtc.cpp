// A stand-in for NVRTC that builds a source for the CPU. Its "machine code" is the library's path.
//
// COMPILE is the compiler's command, and FOLDER is where libraries are kept, by a hash of their source.

#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <string>

namespace {

enum Status { SUCCESS = 0, COMPILATION = 6 };

struct Program {
    std::string source, log, library;
};

Status copy(char* to, const std::string& text) { return strcpy(to, text.c_str()), SUCCESS; }

}  // namespace

extern "C" {

Status nvrtcCreateProgram(Program** program, const char* source, const char*, int, void*, void*) {
    return *program = new Program{source}, SUCCESS;
}

Status nvrtcCompileProgram(Program* program, int, void*) {
    program->library = FOLDER "/" + std::to_string(std::hash<std::string>()(program->source)) + ".so";
    if (access(program->library.c_str(), R_OK) == 0) return SUCCESS;
    std::string draft = program->library + "." + std::to_string(gettid()), source = draft + ".cpp", log = draft + ".log";
    std::ofstream(source) << program->source;
    bool compiled = system((COMPILE " '" + source + "' -o '" + draft + "' 2>'" + log + "'").c_str()) == 0;
    std::ifstream text(log);
    program->log.assign(std::istreambuf_iterator<char>(text), {});
    unlink(source.c_str());
    unlink(log.c_str());
    return compiled && rename(draft.c_str(), program->library.c_str()) == 0 ? SUCCESS : COMPILATION;
}

Status nvrtcGetProgramLogSize(Program* program, size_t* size) { return *size = program->log.size() + 1, SUCCESS; }
Status nvrtcGetProgramLog(Program* program, char* log) { return copy(log, program->log); }
Status nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->library.size() + 1, SUCCESS; }
Status nvrtcGetCUBIN(Program* program, char* cubin) { return copy(cubin, program->library); }
Status nvrtcGetPTXSize(Program*, size_t* size) { return *size = 0, SUCCESS; }
Status nvrtcGetPTX(Program*, char*) { return SUCCESS; }
Status nvrtcDestroyProgram(Program** program) { return delete *program, SUCCESS; }
}
