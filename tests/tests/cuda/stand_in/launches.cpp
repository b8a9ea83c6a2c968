// Modules and kernels. PTX stands for the built-in kernels, and the stand-in NVRTC gives a library's path.

#include <dlfcn.h>

#include <string>

#include "driver.h"
#include "on_cpu.h"

#include "fold.cu"

#include "builtin.cu"

namespace {

struct Module {
    int device;
    std::string ptx;
    void* library;
};

struct Function {
    int device;
    void (*kernel)(allfold::Pass);
    ThreadIndex* index;
};

void run(const Function& function, unsigned blocks, unsigned threads, const allfold::Pass& pass) {
    auto require_bytes = [&](Address address, uint64_t bytes) {
        require(kernel_reaches(function.device, address, bytes), "a kernel's memory is freed or out of reach");
    };
    unsigned addresses = pass.sources + pass.destinations;
    if (pass.table) require_bytes(pass.table, addresses * sizeof(Address));
    if (pass.finish == allfold::MULTIPLY_BY_ELEMENT) require_bytes(pass.argument, 1);
    for (unsigned index = 0; index < addresses; index++) require_bytes(pass.address(index), pass.bytes);
    // Odd blocks go first, since a GPU keeps to no order.
    for (unsigned first : {1, 0}) {
        for (unsigned block = first; block < blocks; block += 2) {
            for (unsigned thread = 0; thread < threads; thread++) {
                *function.index = {{block}, {thread}};
                function.kernel(pass);
            }
        }
    }
}

}  // namespace

extern "C" {

Status cuModuleLoadData(Module** module, const char* image) {
    ENTER;
    TRY(check_capture_mode());
    // The real NVRTC's machine code loads, but cannot run.
    if (strncmp(image, "\177ELF", 4) == 0) return *module = new Module{current}, SUCCESS;
    bool is_ptx = strstr(image, ".target sm_");
    void* library = is_ptx ? dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) : dlopen(image, RTLD_NOW);
    return *module = new Module{current, is_ptx ? image : "", library}, library ? SUCCESS : INVALID_IMAGE;
}

Status cuModuleGetFunction(Function** function, Module* module, const char* name) {
    ENTER;
    if (!module->library) return *function = new Function{-1}, SUCCESS;
    auto kernel = (void (*)(allfold::Pass))dlsym(module->library, name);
    bool is_listed = module->ptx.empty() || module->ptx.find(".entry " + std::string(name) + "(") != std::string::npos;
    *function = new Function{module->device, kernel, (ThreadIndex*)dlsym(module->library, "running_thread")};
    return kernel && is_listed ? SUCCESS : NOT_FOUND;
}

Status cuLaunchKernel(Function* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                      unsigned, Stream* stream, void** parameters, void**) {
    ENTER;
    if (function->device != current || resolve(stream)->device != current) return INVALID_HANDLE;
    if (blocks == 0 || threads > allfold::BLOCK_THREADS) return INVALID_VALUE;
    counts.launches++;
    enqueue(resolve(stream), [=, pass = *(allfold::Pass*)parameters[0]] { run(*function, blocks, threads, pass); });
    return SUCCESS;
}
}
