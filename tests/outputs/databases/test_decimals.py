import numpy as np

from pipeline.formats.decimals import as_meant, singles_as_meant
from pipeline.outputs.database.samples import Samples
from pipeline.outputs.influx.lines import ValueLines


def near_powers_of_ten(dtype, most):
    powers = np.array([float(f"1e{power}") for power in range(-most, most)], dtype)
    return np.concatenate([powers, np.nextafter(powers, dtype(0)), np.nextafter(powers, dtype(np.inf))])


def test_a_float32_becomes_the_number_with_its_shortest_digits():
    random = np.random.default_rng(1)
    any_bits = random.integers(2**32, size=20_000, dtype=np.uint32).view(np.float32)
    readings = np.concatenate([random.normal(20, 5, 5000), np.arange(-2000, 2000) / 10]).astype(np.float32)
    singles = np.concatenate([any_bits[np.isfinite(any_bits)], readings, near_powers_of_ten(np.float32, 38)])
    assert singles_as_meant(singles.astype(float)).tolist() == [as_meant(each) for each in singles.tolist()]


def test_every_line_parses_to_the_very_float_and_time():
    random = np.random.default_rng(2)
    any_bits = random.integers(2**64, size=3000, dtype=np.uint64).view(float)
    spread = random.normal(size=30_000) * 10.0 ** random.integers(-9, 20, 30_000)
    everything = np.concatenate([any_bits[np.isfinite(any_bits)], spread, near_powers_of_ten(np.float64, 40)])
    names = np.array(["a", "", "press.temp", "b", "Tür"], object)
    for numbers in (everything, np.arange(-50, 50.0), np.arange(-50, 50) / 10, np.zeros(1)):
        slots = random.choice([0, 2, 3, 4], len(numbers))
        times = random.integers(-(10**17), 4 * 10**18, len(numbers)).repeat(3)[: len(numbers)]
        samples = Samples(slots, times, np.zeros(len(slots), np.uint32), numbers, np.ones(len(slots), bool), {})
        text = b"".join(ValueLines("m", "g", names).encode(samples)).decode()
        lines = [line.split(" ") for line in text.splitlines()]
        parsed = [(head, float(fields[6:].removesuffix(",status=0i")), int(time)) for head, fields, time in lines]
        heads = [f"m,gateway=g,tag={name}" for name in names[slots]]
        assert sorted(parsed) == sorted(zip(heads, numbers.tolist(), times.tolist(), strict=True))
