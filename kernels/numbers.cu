// How kernels load and store each kind of number. It comes before the sources that compute with them.

// A kind of number has the type that it is stored as, and the one that it is computed in. Integers are
// added and multiplied as `Wrapping`, in which they overflow without harm.
template <typename S, typename W>
struct Plain {
    typedef S Stored;
    typedef W Wrapping;
    static __device__ S load(S value) { return value; }
    static __device__ S store(W value) { return (S)value; }
};

struct Half {
    typedef unsigned short Stored;
    typedef float Wrapping;
#ifdef __HIP__
    static __device__ float load(Stored bits) { return __builtin_bit_cast(_Float16, bits); }
    static __device__ Stored store(float value) { return __builtin_bit_cast(Stored, (_Float16)value); }
#else
    static __device__ float load(Stored bits) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
    static __device__ Stored store(float value) {
        Stored bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        return bits;
    }
#endif
};

struct Brain {
    typedef unsigned short Stored;
    typedef float Wrapping;
    static __device__ float load(Stored bits) { return __uint_as_float((unsigned)bits << 16); }
    // Rounds to nearest, ties to even.
    static __device__ Stored store(float value) {
        const unsigned bits = __float_as_uint(value);
        return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};
