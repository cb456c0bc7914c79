// Rows of memory, as the host's `DeviceRect` describes them. It comes first in every source that takes one.

typedef unsigned long long u64;

struct Rect {
    u64 address, rows;
    // In bytes.
    u64 width, pitch;

    template <typename T>
    __device__ T* row(u64 index) const {
        return (T*)(address + index * pitch);
    }
};
