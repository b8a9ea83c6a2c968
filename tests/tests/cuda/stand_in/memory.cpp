// Allocations, copies, peer access, and IPC handles over shared memory.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <string>
#include <vector>

#include "driver.h"

namespace {

enum Kind { PLAIN, STREAM_ORDERED, PINNED, IMPORTED };

struct Block {
    Kind kind;
    int device;
    size_t len;
    int file = -1;
    // A stream gives a block out again before the task that frees it has run.
    int owners = 1;
};

struct IpcHandle {
    int process, file, device;
    size_t len;
    char unused[40];
};

constexpr int JUNK = 0xcd;
auto& blocks = *new std::map<Address, Block>;
auto& about_to_be_freed = *new std::map<Address, Stream*>;
bool peer_access[DEVICES][DEVICES];
thread_local uint64_t allocations_left = UINT64_MAX;

Block* find(Address address, uint64_t bytes) {
    auto after = blocks.upper_bound(address);
    if (after == blocks.begin()) return nullptr;
    auto& [start, block] = *--after;
    return address + bytes <= start + block.len ? &block : nullptr;
}

Status begin_allocation() {
    TRY(check_capture_mode());
    TRY(take_memory());
    return counts.allocations++, SUCCESS;
}

Address map_file(int file, size_t len) {
    void* start = mmap(nullptr, len, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(start != MAP_FAILED, "no memory");
    return Address(start);
}

Address allocate(Kind kind, size_t len) {
    Address address = Address(memset(aligned_alloc(256, (len + 255) / 256 * 256), JUNK, len));
    blocks[address] = {kind, current, len};
    return address;
}

void release(Address address) {
    require(blocks.count(address), "memory is freed twice");
    Block& block = blocks[address];
    if (--block.owners > 0) return;
    if (block.kind == PLAIN || block.kind == IMPORTED) {
        munmap((void*)address, block.len);
        close(block.file);
    } else {
        free((void*)address);
    }
    blocks.erase(address);
    about_to_be_freed.erase(address);
}

Status enqueue_copy(Stream* stream, Address to, Address from, size_t bytes) {
    if (!find(to, bytes) || !find(from, bytes)) return INVALID_VALUE;
    counts.copies++;
    if (find(to, bytes)->kind == PINNED) counts.downloaded_bytes += bytes;
    enqueue(resolve(stream), [=] {
        require(find(to, bytes) && find(from, bytes), "a copy outlived its memory");
        require(to + bytes <= from || from + bytes <= to, "a copy overlaps itself");
        memcpy((void*)to, (void*)from, bytes);
    });
    return SUCCESS;
}

}  // namespace

bool kernel_reaches(int device, Address address, uint64_t bytes) {
    Block* block = find(address, bytes);
    return block && (block->device == device || block->kind == PINNED ||
                     (block->kind == PLAIN && peer_access[device][block->device]));
}

Status take_memory() { return allocations_left == 0 ? OUT_OF_MEMORY : (allocations_left--, SUCCESS); }

extern "C" {

uint64_t standInAllocatedBlocks() {
    std::lock_guard<std::mutex> lock(big_lock);
    return blocks.size();
}

// Tells how many were left.
uint64_t standInAllowAllocations(uint64_t count) { return std::swap(count, allocations_left), count; }

Status cuCtxEnablePeerAccess(int* peer_device, unsigned) {
    ENTER;
    if (*peer_device == current) return INVALID_DEVICE;
    if (!are_peers(current, *peer_device)) return PEER_ACCESS_UNSUPPORTED;
    if (peer_access[current][*peer_device]) return PEER_ACCESS_ALREADY_ENABLED;
    return peer_access[current][*peer_device] = true, SUCCESS;
}

Status cuMemAlloc_v2(Address* address, size_t len) {
    ENTER;
    if (len == 0) return INVALID_VALUE;
    TRY(begin_allocation());
    int file = memfd_create("stand-in", MFD_CLOEXEC);
    require(file >= 0 && ftruncate(file, len) == 0, "no shared memory");
    *address = map_file(file, len);
    return blocks[*address] = {PLAIN, current, len, file}, SUCCESS;
}

Status cuMemAllocAsync(Address* address, size_t len, Stream* stream) {
    ENTER;
    if (len == 0) return INVALID_VALUE;
    TRY(begin_allocation());
    for (auto [freed, freed_on] : about_to_be_freed) {
        if (freed_on == resolve(stream) && blocks[freed].len == len) {
            blocks[freed].owners++;
            about_to_be_freed.erase(freed);
            return *address = freed, SUCCESS;
        }
    }
    return *address = allocate(STREAM_ORDERED, len), SUCCESS;
}

Status cuMemHostAlloc(Address* address, size_t len, unsigned) {
    ENTER;
    TRY(begin_allocation());
    return *address = allocate(PINNED, len), SUCCESS;
}

Status cuMemFree_v2(Address address) {
    std::lock_guard<std::mutex> lock(big_lock);
    return release(address), SUCCESS;
}

Status cuMemFreeHost(Address address) { return cuMemFree_v2(address); }

// As with the real driver, the default stream is that of whichever context is current.
Status cuMemFreeAsync(Address address, Stream* stream) {
    std::lock_guard<std::mutex> lock(big_lock);
    TRY(check_capture_mode());
    require(blocks.count(address), "memory is freed twice");
    require(current >= 0 || uintptr_t(stream) > 2, "memory is freed on the default stream of no context");
    stream = about_to_be_freed[address] = resolve(stream);
    return enqueue(stream, [=] { release(address); }), SUCCESS;
}

Status cuMemsetD8Async(Address to, unsigned char byte, size_t bytes, Stream* stream) {
    ENTER;
    enqueue(resolve(stream), [=] {
        require(find(to, bytes), "a fill outlived its memory");
        memset((void*)to, byte, bytes);
    });
    return SUCCESS;
}

Status cuMemcpyAsync(Address to, Address from, size_t bytes, Stream* stream) {
    ENTER;
    return enqueue_copy(stream, to, from, bytes);
}

Status cuMemcpyDtoDAsync_v2(Address to, Address from, size_t bytes, Stream* stream) {
    return cuMemcpyAsync(to, from, bytes, stream);
}

Status cuMemcpyPeerAsync(Address to, int* to_device, Address from, int* from_device, size_t bytes, Stream* stream) {
    ENTER;
    if (!kernel_reaches(*to_device, to, bytes) || !kernel_reaches(*from_device, from, bytes)) return INVALID_VALUE;
    return enqueue_copy(stream, to, from, bytes);
}

// Pageable memory is read before the call returns.
Status cuMemcpyHtoDAsync_v2(Address to, const char* from, size_t bytes, Stream* stream) {
    ENTER;
    if (find(Address(from), bytes)) return enqueue_copy(stream, to, Address(from), bytes);
    if (!find(to, bytes)) return INVALID_VALUE;
    enqueue(resolve(stream), [=, staged = std::vector<char>(from, from + bytes)] {
        require(find(to, bytes), "an upload outlived its memory");
        memcpy((void*)to, staged.data(), bytes);
    });
    return SUCCESS;
}

// Pageable memory is written before the call returns.
Status cuMemcpyDtoHAsync_v2(void* to, Address from, size_t bytes, Stream* stream) {
    ENTER;
    if (find(Address(to), bytes)) return enqueue_copy(stream, Address(to), from, bytes);
    wait_for(resolve(stream)->end(), lock);
    if (!find(from, bytes)) return INVALID_VALUE;
    return memcpy(to, (void*)from, bytes), SUCCESS;
}

Status cuIpcGetMemHandle(IpcHandle* handle, Address address) {
    ENTER;
    if (current == PLAIN_DEVICE) return NOT_SUPPORTED;
    if (!blocks.count(address) || blocks[address].kind != PLAIN) return INVALID_VALUE;
    return *handle = {getpid(), blocks[address].file, current, blocks[address].len}, SUCCESS;
}

Status cuIpcOpenMemHandle_v2(Address* address, IpcHandle handle, unsigned) {
    ENTER;
    if (handle.process == getpid()) return INVALID_CONTEXT;
    if (!are_peers(current, handle.device)) return PEER_ACCESS_UNSUPPORTED;
    TRY(begin_allocation());
    std::string path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
    int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0) return INVALID_HANDLE;
    *address = map_file(file, handle.len);
    return blocks[*address] = {IMPORTED, current, handle.len, file}, SUCCESS;
}

Status cuIpcCloseMemHandle(Address address) { return cuMemFree_v2(address); }
}
