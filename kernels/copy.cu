// Copies that the copy engines do badly: many small ones, and gathers by index.
// Written for CUDA and HIP alike: no headers, and no assumption about the warp size.

typedef unsigned long long u64;

struct __attribute__((aligned(16))) Bytes16 {
    u64 low, high;
};

// A rectangle of bytes. The host's `Piece` has the same fields.
struct Piece {
    u64 from, to, rows, width, from_pitch, to_pitch;
};

template <typename Word>
__device__ void copy_row(u64 from, u64 to, u64 bytes) {
    const Word* __restrict__ source = (const Word*)from;
    Word* __restrict__ target = (Word*)to;
    const u64 count = bytes / sizeof(Word), step = blockDim.x;
    u64 i = threadIdx.x;
    // Four loads in flight for each thread hide the latency of memory.
    for (; i + 3 * step < count; i += 4 * step) {
        const Word a = source[i], b = source[i + step], c = source[i + 2 * step], d = source[i + 3 * step];
        target[i] = a;
        target[i + step] = b;
        target[i + 2 * step] = c;
        target[i + 3 * step] = d;
    }
    for (; i < count; i += step) target[i] = source[i];
}

// `from` and `to` must be equally far from a multiple of the word size.
template <typename Word>
__device__ void copy_span(u64 from, u64 to, u64 bytes) {
    u64 head = (sizeof(Word) - to % sizeof(Word)) % sizeof(Word);
    if (head > bytes) head = bytes;
    const u64 tail = head + (bytes - head) / sizeof(Word) * sizeof(Word);
    copy_row<unsigned char>(from, to, head);
    copy_row<Word>(from + head, to + head, tail - head);
    copy_row<unsigned char>(from + tail, to + tail, bytes - tail);
}

// The host keeps a piece of several rows under 2^32 bytes.
template <typename Word>
__device__ void copy_rectangle(const Piece& piece) {
    if (piece.rows == 1) return copy_span<Word>(piece.from, piece.to, piece.width);
    const unsigned words = piece.width / sizeof(Word), count = words * piece.rows;
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < count; i += blockDim.x) {
        const u64 row = i / words, word = i % words;
        ((Word*)(piece.to + row * piece.to_pitch))[word] = ((const Word*)(piece.from + row * piece.from_pitch))[word];
    }
}

__device__ void copy_piece(const Piece piece) {
    const u64 odd = piece.rows == 1 ? piece.from ^ piece.to
                                    : piece.from | piece.to | piece.width | piece.from_pitch | piece.to_pitch;
    if (odd % 16 == 0) copy_rectangle<Bytes16>(piece);
    else if (odd % 8 == 0) copy_rectangle<u64>(piece);
    else if (odd % 4 == 0) copy_rectangle<unsigned>(piece);
    else if (odd % 2 == 0) copy_rectangle<unsigned short>(piece);
    else copy_rectangle<unsigned char>(piece);
}

// One block for each piece.
__device__ void copy_own_piece(const Piece* pieces) {
    // The table may be in host memory, so only a few threads cross the bus for it.
    __shared__ Piece shared;
    if (threadIdx.x < sizeof(Piece) / sizeof(u64)) {
        ((u64*)&shared)[threadIdx.x] = ((const u64*)(pieces + blockIdx.x))[threadIdx.x];
    }
    __syncthreads();
    copy_piece(shared);
}

extern "C" __global__ void copy_pieces(const Piece* pieces) { copy_own_piece(pieces); }

// Writes `flag` so that whoever in the system sees it also sees the writes before it.
__device__ void release(volatile u64* flag, u64 value) {
#if __CUDA_ARCH__ >= 700
    // The fence below is sequentially consistent, which is more than this needs.
    asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(flag), "l"(value) : "memory");
#else
    __threadfence_system();
    *flag = value;
#endif
}

// As `copy_pieces`, and the block that finishes last writes `launch` to `flag`,
// in host memory, and leaves `finished` at 0 again.
//
// The host then tells its peers, whose GPUs and network cards read the copies. So each block releases its
// writes to the last, on this GPU, and the last releases them to the whole system. CUDA's memory model makes
// that transitive, and a system fence in every block would cost a microsecond more.
//
// A few small pieces in a table on the device come as one block, with a row of threads for each. That saves the count.
extern "C" __global__ void copy_pieces_and_tell(const Piece* pieces, unsigned* finished, volatile u64* flag, u64 launch,
                                                u64 table_is_on_host) {
    if (table_is_on_host) copy_own_piece(pieces);
    else copy_piece(pieces[blockIdx.x + threadIdx.y]);
    __syncthreads();
    if (threadIdx.x != 0 || threadIdx.y != 0) return;
    if (gridDim.x > 1) {
        __threadfence();
        if (atomicInc(finished, gridDim.x - 1) != gridDim.x - 1) return;
    }
    release(flag, launch);
}

// How the blocks of a launch share one look at the guard. It is all zeros between launches.
struct Verdict {
    // The blocks that have asked for it, and those that have read it.
    unsigned asked, read;
    // 0 until it is known, and then GO or STOP.
    volatile unsigned value;
};

enum { GO = 1, STOP = 2 };

struct GuardedCopy {
    // In device memory.
    const Piece* pieces;
    Verdict* verdict;
    // In host memory.
    const volatile u64* guard;
};

// Reads of one word across the bus take turns, at about a microsecond each. So only the first block to come makes one. The
// others wait for a block that is running already, and never for another process.
__device__ unsigned look_at_guard(const GuardedCopy& call) {
    Verdict& verdict = *call.verdict;
    if (atomicInc(&verdict.asked, gridDim.x - 1) == 0) verdict.value = *call.guard == 0 ? GO : STOP;
    unsigned value;
    do value = verdict.value;
    while (value == 0);
    __threadfence();
    if (atomicInc(&verdict.read, gridDim.x - 1) == gridDim.x - 1) {
        __threadfence();
        verdict.value = 0;
    }
    return value;
}

// One block for each piece. They copy nothing if the guard is set.
extern "C" __global__ void guarded_copy(GuardedCopy call) {
    __shared__ unsigned verdict;
    const Piece piece = call.pieces[blockIdx.x];
    if (threadIdx.x == 0) verdict = look_at_guard(call);
    __syncthreads();
    if (verdict == GO) copy_piece(piece);
}

template <typename Word>
__device__ void gather_words(const Piece& piece, const u64* rows, const u64* cols, u64 size, u64 transposing) {
    const u64 words = piece.width / sizeof(Word), element = size / sizeof(Word);
    const u64 step = (u64)gridDim.x * blockDim.x;
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < piece.rows * words; i += step) {
        const u64 row = i / words, word = i % words;
        u64 from_row = row, from_word = word;
        if (cols || transposing) {
            const u64 col = transposing ? row : word / element;
            if (transposing) from_row = word / element;
            from_word = (cols ? cols[col] : col) * element + word % element;
        }
        if (rows) from_row = rows[from_row];
        ((Word*)(piece.to + row * piece.to_pitch))[word] = ((const Word*)(piece.from + from_row * piece.from_pitch))[from_word];
    }
}

// to[i][j] = from[rows[i]][cols[j]] for elements of `size` bytes, or to[j][i] if `transposing`.
// A null list is the identity.
extern "C" __global__ void gather(Piece piece, const u64* rows, const u64* cols, u64 size, u64 transposing) {
    const u64 odd = piece.from | piece.to | piece.from_pitch | piece.to_pitch | (cols || transposing ? size : piece.width);
    if (odd % 16 == 0) gather_words<Bytes16>(piece, rows, cols, size, transposing);
    else if (odd % 8 == 0) gather_words<u64>(piece, rows, cols, size, transposing);
    else if (odd % 4 == 0) gather_words<unsigned>(piece, rows, cols, size, transposing);
    else if (odd % 2 == 0) gather_words<unsigned short>(piece, rows, cols, size, transposing);
    else gather_words<unsigned char>(piece, rows, cols, size, transposing);
}
