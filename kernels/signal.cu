// Kernels that use the flags through which streams wait for each other.

typedef unsigned long long u64;

enum SignalKind { NO_SIGNAL, WAIT, SET_LOWER, SET };

struct Signals {
    struct {
        u64 kind, address, value;
    } each[32];
};

// Stream memory operations as one thread, for a vendor that has none on shared host memory.
// `src/device/signal.rs` says what each does.
extern "C" __global__ void run_signals(Signals signals) {
    for (const auto& signal : signals.each) {
        if (signal.kind == NO_SIGNAL) return;
        __threadfence_system();
        if (signal.kind == SET_LOWER) *(volatile unsigned*)signal.address = (unsigned)signal.value;
        if (signal.kind == SET) *(volatile u64*)signal.address = signal.value;
        while (signal.kind == WAIT && *(volatile long long*)signal.address < (long long)signal.value) {
        }
    }
}

struct CheckPeers {
    volatile u64* own_health;
    u64 count;
    const u64 *healths, *holds;
};

// One thread for each NCCL peer. `src/transport/queued/peer_health.rs` describes the call.
extern "C" __global__ void check_peers(CheckPeers call) {
    const u64 peer = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    if (peer < call.count && call.healths[peer] != 0 && *call.own_health == 0) *call.own_health = call.holds[peer];
}
