"""Calls follow a producer that is still running on a stream of its own, and come before its next work."""

import contextlib
import unittest

import numpy as np
import rankweave
from common import HAS_GPU, Test, each

# About a tenth of a second on a GPU.
CYCLES = 200_000_000
SPIN = 'extern "C" __global__ void spin(long long cycles) { for (long long end = clock64() + cycles; clock64() < end;); }'


@contextlib.contextmanager
def side_stream(case):
    """Makes a stream current that the default one does not wait for. It gives a call that keeps that busy."""
    module = case.library.module
    if case.library.name == "torch":
        module.cuda.synchronize()
        stream = module.cuda.Stream()
        with module.cuda.stream(stream):
            yield lambda: (module.cuda._sleep(CYCLES), not stream.query())[1]
    else:
        module.cuda.Device().synchronize()
        spin = module.RawKernel(SPIN, "spin")
        with module.cuda.Stream(non_blocking=True) as stream:
            yield lambda: (spin((1,), (1,), (np.int64(CYCLES),)), not stream.done)[1]
    stream.synchronize()


class OnlyInterface:
    """An array of a library that has only the CUDA array interface."""

    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@unittest.skipUnless(HAS_GPU, "it needs a GPU")
class Streams(Test):
    @each("cupy", "torch")
    def test_each_kind_of_call_follows_the_producer(self, case):
        values, ones = case.random((case.size, case.size, 1000), "i8"), [1] * case.size
        own = case.make(values[case.rank])
        x, y = own * 0, own * 0
        group = case.comm.group()
        group.all_to_allv(x, ones, y, ones)

        def scoped():
            with case.comm.group() as once:
                once.all_to_allv(x, ones, y, ones)
            return y

        with group.prepare() as prepared, side_stream(case) as keep_busy:
            prepared.enqueue()
            prepared.wait()
            calls = [
                lambda: case.comm.all_to_allv(x, ones)[0],
                scoped,
                lambda: (prepared.run(), y)[1],
                lambda: (prepared.enqueue(), y)[1],
                lambda: case.comm.array(x[None]).redistribute(1).local[:, 0],
            ]
            for step, call in enumerate(calls, 1):
                x += own * 0
                self.assertTrue(keep_busy())
                x += own
                case.assert_same(call() + 1, step * values[:, case.rank] + 1)
                prepared.wait()

    @each("cupy", all_routes=False)
    def test_the_cuda_array_interface_names_its_stream(self, case):
        values = case.random((case.size, 100))
        own = case.make(values[case.rank])
        x = own + own
        x += own * 0
        with side_stream(case) as keep_busy:
            self.assertTrue(keep_busy())
            x += own
            wrapped = OnlyInterface(x)
            with case.library.module.cuda.Stream.null:
                gathered = case.comm.all_gather(wrapped)
        self.assertIsInstance(gathered, rankweave.Buffer)
        case.assert_close(case.library.module.asarray(gathered), 3 * values.ravel())
        case.assert_close(case.library.module.from_dlpack(gathered), 3 * values.ravel())

    @each("jax", all_routes=False)
    def test_jax_is_still_computing_at_the_call_and_after_it(self, case):
        jax, values = case.library.module, case.random((case.size, 1 << 20), "i8")
        slowly_add = jax.jit(lambda x, steps: jax.lax.fori_loop(0, 300, lambda _, y: y[::-1] + steps, x))
        results = []
        for step in range(4):
            # Each result is dropped while JAX still reads it, and the next one would like its memory.
            results.append(
                slowly_add(
                    case.comm.all_reduce(slowly_add(case.make(values[case.rank]), step), in_place=False), 1
                )
            )
        for step, result in enumerate(results):
            case.assert_same(result, values.sum(0) + 300 * (step * case.size + 1))

    @each("torch")
    def test_a_graph_replays_a_group_between_kernels(self, case):
        torch, values = case.library.module, case.random((case.size, 500), "i8")
        x, group = case.make(values[case.rank]), case.comm.group()
        group.all_reduce(x)
        with group.prepare() as prepared:
            prepared.enqueue()
            prepared.wait()
            graph, expected = torch.cuda.CUDAGraph(), values.sum(0)
            with torch.cuda.graph(graph):
                x += case.rank
                prepared.enqueue()
                x %= 1000
            for _ in range(5):
                graph.replay()
                expected = (case.size * expected + sum(range(case.size))) % 1000
            case.assert_same(x, expected)
            prepared.wait()
            del graph

    @each("torch", all_routes=False)
    def test_the_cpu_back_end_refuses_a_gpus_array(self, case):
        with rankweave.Comm(backend="cpu") as comm:
            case.assert_refused("back end is cpu", lambda: comm.all_reduce(case.make(np.ones(3))))
