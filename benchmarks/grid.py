"""`grid_map` beside nested `vmap`, on the CPU: the time of a call, and of its gradient.

python -m benchmarks.grid [--devices N] [--side N]
"""

import argparse
import functools
import statistics
import timeit

import jax
import jax.numpy as jnp
import numpy as np

from shardflow import grid_map

WIDTH = 64
RUNS = 21


def point(a, b):
    """Four steps of a small recurrent network, from the state `a` with the input `b`."""
    weights = jnp.sin(jnp.arange(WIDTH * WIDTH, dtype="float32")).reshape(WIDTH, WIDTH) / 8
    for _ in range(4):
        a = jnp.tanh((a * b) @ weights + b)
    return a.sum()


def contenders(devices):
    yield "nested `vmap`", 1, jax.vmap(jax.vmap(point, (None, 0)), (0, None))
    for count in sorted({1, devices}):
        for size in (10**9, 1024, 1):
            mapped = functools.partial(grid_map, point, devices=jax.devices()[:count], max_vmap_size=size)
            yield f"`grid_map`, {'all' if size == 10**9 else f'{size:,}'} at once", count, mapped


def measure(fn, args):
    compiled = jax.jit(fn).lower(*args).compile()
    result = np.asarray(compiled(*args))
    seconds = statistics.median(timeit.repeat(lambda: compiled(*args).block_until_ready(), number=1, repeat=RUNS))
    return result, f"{seconds * 1e3:,.1f} ms"


def gradient_of(fn):
    return jax.grad(lambda a, b: fn(a, b).mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--side", type=int, default=200, help="the length of each of the grid's two axes")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", options.devices)
    args = list(np.random.default_rng(0).normal(size=(2, options.side, WIDTH)).astype("float32"))
    print(f"{options.side**2:,} points, JAX {jax.__version__}\n")
    print("| Method | Devices | Call | Gradient |\n|---|---|---|---|")
    expected = None
    for name, count, fn in contenders(options.devices):
        results, cells = zip(measure(fn, args), measure(gradient_of(fn), args), strict=True)
        expected = expected or results
        for found, reference in zip(results, expected, strict=True):
            np.testing.assert_allclose(found, reference, atol=1e-3 * np.abs(reference).max())
        print(f"| {name} | {count} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
