// A stand-in for NVIDIA's driver that runs the real kernel source on the CPU. It is only for tests.
//
// Work is done as late as the driver's rules allow, and streams are mixed at random, so a missing wait
// gives a wrong result. Touching memory that is freed, or out of a context's reach, ends the process.
//
// It has four GPUs. 0 and 1 can read each other. 2 can read no other. 3 also lacks IPC and memory pools.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

using Address = uint64_t;

enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    PEER_ACCESS_UNSUPPORTED = 217,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    PEER_ACCESS_ALREADY_ENABLED = 704,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_UNJOINED = 904,
    CAPTURE_ISOLATION = 905,
    CAPTURED_EVENT = 907,
};

constexpr int DEVICES = 4;
constexpr int PLAIN_DEVICE = 3;
inline bool are_peers(int a, int b) { return a == b || a + b == 1; }

struct Capture;
struct Stream;

// The moment at which `stream` has done this many of its tasks.
struct Point {
    Stream* stream = nullptr;
    uint64_t tasks = 0;
};

struct Task {
    Point after;
    std::function<void()> run;
};

struct Stream {
    int device;
    std::deque<Task> tasks;
    uint64_t done = 0;
    bool is_held = false;
    Capture* capture = nullptr;
    uint64_t captured_tasks = 0;

    Point end() { return {this, done + tasks.size()}; }
};

// What a test can count, for its own thread. `Counts` in mod.rs has the same layout.
struct Counts {
    uint64_t calls, downloaded_bytes, allocations, waits, launches, copies;
};

extern thread_local Counts counts;
// The device whose context is current, or -1.
extern thread_local int current;
extern std::mutex big_lock;
extern bool has_failed;

// Starts a call that needs a working context.
#define ENTER \
    std::unique_lock<std::mutex> lock(big_lock); \
    counts.calls++; \
    if (has_failed) return ILLEGAL_ADDRESS; \
    if (current < 0) return INVALID_CONTEXT

#define TRY(call) \
    if (Status status = call) return status

inline void require(bool condition, const char* fault) {
    if (condition) return;
    fprintf(stderr, "the stand-in CUDA driver found a fault: %s\n", fault);
    abort();
}

// Finds the current context's default stream for a handle that stands for it.
Stream* resolve(Stream* handle);
void enqueue(Stream* stream, std::function<void()> run);
void wait_for(Point point, std::unique_lock<std::mutex>& lock);
// Whether a kernel on `device` may touch these bytes.
bool kernel_reaches(int device, Address address, uint64_t bytes);
// Fails once this thread has made all the allocations that a test allows it.
Status take_memory();

// Keeps a capture from giving a graph, and returns `status`.
Status spoil(Capture* capture, Status status);
// Takes a stream into the capture of an event that it waits for.
Status join(Capture* capture, Stream* stream);
// For what cuda.h calls a potentially unsafe call: one that polls, waits, allocates or frees.
Status check_capture_mode();
// For a call that involves every stream of the current context.
Status check_context_is_not_captured();
