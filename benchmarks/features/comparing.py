"""Compares a feature's cost with the yardstick task's, and with its own on a larger input."""

from harness.table import print_figure
from harness.usage import format_cpu

ALLOWANCE = 3  # A feature may cost as much as this many yardstick tasks.
NOISE, LINEAR = 1.25, "at most 10× the smaller, and a quarter for noise"


def cpu(shares):
    total = sum(shares.values())
    return f"{total:.1f} ms ({format_cpu({n: ms for n, ms in shares.items() if ms >= total / 10})})"


async def yardstick_ms(bench, deployment):
    await deployment.yardstick(bench.size(100))
    return 1000 * (await deployment.yardstick(count := bench.size(400))).cpu / count


class Comparison:
    """Prints the cost of features, and whether each is within its target.

    The methods take `cost(size, count)`, which does something `count` times and returns its Usage.
    """

    def __init__(self, bench, yardstick):
        self._bench, self._budget = bench, ALLOWANCE * yardstick

    def judge(self, figure, shares):
        total = sum(shares.values())
        print_figure(figure, cpu(shares), f"at most {self._budget:.1f} ms", total <= self._budget)
        return total

    async def once(self, figure, cost, size=None, count=200):
        await cost(size, self._bench.size(count / 20))
        shares = (await cost(size, count := self._bench.size(count))).per(count)
        return self.judge(figure, shares)

    async def small_and_large(self, figure, cost, size, count=200):
        """Measures at `size` and at ten times that. `figure` has a `{}` for the size."""
        small = await self.once(figure.format(size), cost, size, count)
        shares = (await cost(10 * size, count := self._bench.size(count / 2))).per(count)
        met = sum(shares.values()) <= 10 * NOISE * small
        print_figure(figure.format(10 * size), cpu(shares), LINEAR, met)
