// Devices, contexts, streams and events.

#include <map>
#include <random>
#include <set>
#include <thread>

#include "driver.h"

thread_local Counts counts;
thread_local int current = -1;
std::mutex big_lock;
bool has_failed;

namespace {

struct Context {
    int device;
};

Context contexts[DEVICES] = {{0}, {1}, {2}, {3}};
Stream* default_streams[DEVICES] = {new Stream{0}, new Stream{1}, new Stream{2}, new Stream{3}};
// Never destroyed, since threads may outlive `main`.
auto& busy_streams = *new std::set<Stream*>;
std::minstd_rand dice;

struct Event {
    int device;
    Point point;
    // The one that it was last recorded in.
    Capture* capture = nullptr;
};

bool has_come(Point point) { return !point.stream || point.stream->done >= point.tasks; }

// Runs one task that `point` depends on, unless a stream is held.
bool step_towards(Point point) {
    Stream* stream = point.stream;
    if (has_come(point) || stream->is_held) return false;
    if (!has_come(stream->tasks.front().after)) return step_towards(stream->tasks.front().after);
    if (stream->tasks.front().run) stream->tasks.front().run();
    stream->tasks.pop_front();
    stream->done++;
    if (stream->tasks.empty()) busy_streams.erase(stream);
    return true;
}

// Lets work that nobody has asked for overtake.
void run_some_other_work() {
    if (busy_streams.empty()) return;
    Point end = (*std::next(busy_streams.begin(), dice() % busy_streams.size()))->end();
    for (int tasks = dice() % 4; tasks > 0 && step_towards(end); tasks--) {}
}

// In lockstep, all work waits until every thread has polled for long with nothing new to enqueue.
struct {
    size_t threads = 0;
    uint64_t steps = 0;
    // Polls are counted twice over, so that a message sent late in the first count is acted on.
    int counts_ended = 0;
    std::map<std::thread::id, int> polls;
} lockstep;

void poll_in_lockstep() {
    const int LONG = 50;
    lockstep.polls[std::this_thread::get_id()]++;
    size_t waiting = 0;
    for (auto [thread, polls] : lockstep.polls) waiting += polls >= LONG;
    if (waiting < lockstep.threads) return;
    lockstep.polls.clear();
    if (++lockstep.counts_ended < 2) return;
    while (!busy_streams.empty()) step_towards((*busy_streams.begin())->end());
    lockstep.counts_ended = 0;
    lockstep.steps++;
}

void push(Stream* stream, Task task) {
    lockstep.polls.clear();
    lockstep.counts_ended = 0;
    if (stream->capture) return void(stream->captured_tasks++);
    stream->tasks.push_back(std::move(task));
    busy_streams.insert(stream);
}

}  // namespace

Stream* resolve(Stream* handle) { return uintptr_t(handle) <= 2 ? default_streams[current] : handle; }

void enqueue(Stream* stream, std::function<void()> run) { push(stream, {{}, std::move(run)}); }

void wait_for(Point point, std::unique_lock<std::mutex>& lock) {
    counts.waits++;
    while (!has_come(point)) {
        if (step_towards(point)) continue;
        lock.unlock();
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        lock.lock();
    }
}

extern "C" {

Counts standInCounts() { return counts; }

// While it is held, a stream does nothing, as if a long kernel were ahead of its work.
void standInHold(Stream* stream, bool is_held) {
    std::lock_guard<std::mutex> lock(big_lock);
    stream->is_held = is_held;
}

uint64_t standInLockstep(size_t threads) {
    std::lock_guard<std::mutex> lock(big_lock);
    return lockstep.threads = threads, lockstep.steps;
}

// From now on every context is broken, as after a kernel's fault.
void standInFail() {
    std::lock_guard<std::mutex> lock(big_lock);
    has_failed = true;
}

Status cuDriverGetVersion(int* version) {
    const char* chosen = getenv("STAND_IN_VERSION");
    return *version = chosen ? atoi(chosen) : 12000, SUCCESS;
}

// The real NVRTC 13 asks for the private interface to the cache of compiled code.
Status cuGetExportTable(void** table, void*) { return *table = nullptr, NOT_SUPPORTED; }

Status cuInit(unsigned) { return SUCCESS; }
Status cuDeviceGetCount(int* count) { return *count = DEVICES, SUCCESS; }
Status cuDeviceGet(int* device, int ordinal) { return *device = ordinal, ordinal < DEVICES ? SUCCESS : INVALID_DEVICE; }
Status cuDeviceGetName(char* name, int len, int) { return snprintf(name, len, "NOT A GPU: a stand-in"), SUCCESS; }
Status cuGetErrorName(Status, const char** name) { return *name = "STAND_IN_ERROR", SUCCESS; }
Status cuGetErrorString(Status, const char** text) { return *text = "the stand-in refused", SUCCESS; }

Status cuDeviceGetAttribute(int* value, int attribute, int device) {
    enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, HAS_MEMORY_POOLS = 115 };
    switch (attribute) {
    case CAPABILITY_MAJOR: return *value = 8, SUCCESS;
    case CAPABILITY_MINOR: return *value = 0, SUCCESS;
    case HAS_MEMORY_POOLS: return *value = device != PLAIN_DEVICE, SUCCESS;
    default: return INVALID_VALUE;
    }
}

Status cuDevicePrimaryCtxRetain(Context** context, int device) { return *context = &contexts[device], SUCCESS; }
Status cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
Status cuCtxGetId(Context* context, unsigned long long* id) { return *id = context->device + 1, SUCCESS; }
Status cuCtxGetCurrent(Context** context) { return *context = current < 0 ? nullptr : &contexts[current], SUCCESS; }
Status cuCtxSetCurrent(Context* context) { return current = context ? context->device : -1, SUCCESS; }

// This passes over held streams, which belong to other tests.
Status cuCtxSynchronize() {
    ENTER;
    TRY(check_context_is_not_captured());
    counts.waits++;
    for (Stream* stream : std::set<Stream*>(busy_streams)) {
        while (stream->device == current && step_towards(stream->end())) {}
    }
    return SUCCESS;
}

Status cuCtxRecordEvent(Context* context, Event* event) {
    ENTER;
    if (context->device != event->device) return INVALID_HANDLE;
    TRY(check_context_is_not_captured());
    Stream* all = new Stream{context->device};
    for (Stream* stream : std::set<Stream*>(busy_streams)) {
        if (stream->device == context->device) push(all, {stream->end(), nullptr});
    }
    return *event = {event->device, all->end()}, SUCCESS;
}

Status cuStreamCreate(Stream** stream, unsigned) {
    ENTER;
    TRY(take_memory());
    return *stream = new Stream{current}, SUCCESS;
}

Status cuStreamCreateWithPriority(Stream** stream, unsigned flags, int) { return cuStreamCreate(stream, flags); }

// Its work goes on, and events may still point at it.
Status cuStreamDestroy_v2(Stream*) { return SUCCESS; }

Status cuStreamSynchronize(Stream* stream) {
    ENTER;
    if (resolve(stream)->capture) return spoil(resolve(stream)->capture, CAPTURE_UNSUPPORTED);
    TRY(check_capture_mode());
    return wait_for(resolve(stream)->end(), lock), SUCCESS;
}

Status cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    ENTER;
    if (event->capture) return join(event->capture, resolve(stream));
    if (resolve(stream)->capture && event->point.stream) return spoil(resolve(stream)->capture, CAPTURE_ISOLATION);
    return push(resolve(stream), {event->point, nullptr}), SUCCESS;
}

Status cuEventCreate(Event** event, unsigned) {
    ENTER;
    TRY(take_memory());
    return *event = new Event{current}, SUCCESS;
}

Status cuEventDestroy_v2(Event* event) { return delete event, SUCCESS; }

Status cuEventRecord(Event* event, Stream* stream) {
    ENTER;
    if (resolve(stream)->device != event->device) return INVALID_HANDLE;
    // An event is a task too, so that a held stream holds it.
    enqueue(resolve(stream), nullptr);
    event->capture = resolve(stream)->capture;
    return event->point = resolve(stream)->end(), SUCCESS;
}

Status cuEventQuery(Event* event) {
    std::lock_guard<std::mutex> lock(big_lock);
    if (has_failed) return ILLEGAL_ADDRESS;
    if (event->capture) return spoil(event->capture, CAPTURED_EVENT);
    TRY(check_capture_mode());
    if (has_come(event->point)) return SUCCESS;
    if (lockstep.threads) return poll_in_lockstep(), NOT_READY;
    run_some_other_work();
    for (int tasks = dice() % 8; tasks > 0 && step_towards(event->point); tasks--) {}
    return NOT_READY;
}

Status cuEventSynchronize(Event* event) {
    ENTER;
    if (event->capture) return spoil(event->capture, CAPTURED_EVENT);
    TRY(check_capture_mode());
    return wait_for(event->point, lock), SUCCESS;
}
}
