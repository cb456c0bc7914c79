// Stream memory operations as a kernel of one thread, for a vendor that has none on shared host memory.
// `src/device/signal.rs` says what each does.

typedef unsigned long long u64;

enum SignalKind { NO_SIGNAL, WAIT, SET_LOWER, SET };

struct Signals {
    struct {
        u64 kind, address, value;
    } each[32];
};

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
