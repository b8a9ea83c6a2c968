// Graph capture: which streams are in one, and which calls spoil it. No graph is ever run.

#include <list>
#include <thread>
#include <vector>

#include "driver.h"

enum Mode { GLOBAL, THREAD_LOCAL, RELAXED };

struct Capture {
    Mode mode;
    std::thread::id thread;
    // The first is where it began. There are none once it has ended.
    std::vector<Stream*> streams;
    bool is_spoilt = false;
};

namespace {

// Never destroyed, since events point at them.
auto& captures = *new std::list<Capture>;
thread_local Mode thread_mode = GLOBAL;
thread_local bool are_captures_hidden;

template <class Conflicts>
Status spoil_captures(Conflicts conflicts) {
    Status status = SUCCESS;
    for (Capture& capture : captures) {
        if (!capture.streams.empty() && conflicts(capture)) status = spoil(&capture, CAPTURE_UNSUPPORTED);
    }
    return status;
}

}  // namespace

Status spoil(Capture* capture, Status status) { return capture->is_spoilt = true, status; }

Status join(Capture* capture, Stream* stream) {
    if (capture->streams.empty()) return INVALID_VALUE;
    if (stream->capture == capture) return SUCCESS;
    if (stream->capture) return spoil(stream->capture, CAPTURE_ISOLATION);
    capture->streams.push_back(stream);
    return stream->capture = capture, SUCCESS;
}

Status check_capture_mode() {
    return spoil_captures([](Capture& capture) {
        if (thread_mode == RELAXED || capture.mode == RELAXED) return false;
        return capture.thread == std::this_thread::get_id() || (thread_mode == GLOBAL && capture.mode == GLOBAL);
    });
}

Status check_context_is_not_captured() {
    return spoil_captures([](Capture& capture) { return capture.streams[0]->device == current; });
}

extern "C" {

// As if each capture began just after this thread had asked about it.
void standInHideCaptures(bool are_hidden) { are_captures_hidden = are_hidden; }

Status cuThreadExchangeStreamCaptureMode(Mode* mode) { return std::swap(*mode, thread_mode), SUCCESS; }

Status cuStreamIsCapturing(Stream* stream, int* status) {
    ENTER;
    Capture* capture = are_captures_hidden ? nullptr : resolve(stream)->capture;
    return *status = capture ? 1 + capture->is_spoilt : 0, SUCCESS;
}

Status cuStreamBeginCapture_v2(Stream* stream, Mode mode) {
    ENTER;
    if (resolve(stream) != stream || stream->capture) return CAPTURE_UNSUPPORTED;
    captures.push_back({mode, std::this_thread::get_id(), {stream}});
    return stream->capture = &captures.back(), SUCCESS;
}

// The graph is null if nothing was captured. Other streams never count as having joined again.
Status cuStreamEndCapture(Stream* stream, void** graph) {
    ENTER;
    Capture* capture = stream->capture;
    if (!capture) return INVALID_VALUE;
    bool is_joined = capture->streams.size() == 1;
    *graph = stream->captured_tasks ? capture : nullptr;
    for (Stream* member : capture->streams) member->capture = nullptr, member->captured_tasks = 0;
    capture->streams.clear();
    return capture->is_spoilt ? CAPTURE_INVALIDATED : is_joined ? SUCCESS : CAPTURE_UNJOINED;
}
}
