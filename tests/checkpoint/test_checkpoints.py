"""Compares the checkpoint kernels with TensorFlow's, which run in this process."""

import itertools

import numpy as np
import pytest

REAL_DTYPES = "float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
DTYPES = [*REAL_DTYPES.split(), "complex64", "complex128", "bool", "string"]
DIRECTIONS = [("native", "stock"), ("stock", "native")]


@pytest.fixture
def directory(testbed, tmp_path):
    path = testbed.shared / tmp_path.name
    path.mkdir()
    return path


@pytest.fixture
def ops(tf, run_on, testbed):
    class Ops:
        def save(self, device, prefix, names, slices, tensors):
            tensors = [tf.constant(tensor) for tensor in tensors]
            arguments = {"tensor_names": names, "shape_and_slices": slices, "tensors": tensors}
            run_on(getattr(testbed, device), tf.raw_ops.SaveV2, prefix=str(prefix), **arguments)

        def restore(self, device, prefix, names, slices, dtypes):
            arguments = {"tensor_names": names, "shape_and_slices": slices, "dtypes": dtypes}
            return run_on(
                getattr(testbed, device), tf.raw_ops.RestoreV2, prefix=str(prefix), **arguments
            )

        def merge(self, device, parts, prefix, **options):
            run_on(
                getattr(testbed, device),
                tf.raw_ops.MergeV2Checkpoints,
                checkpoint_prefixes=[str(part) for part in parts],
                destination_prefix=str(prefix),
                **options,
            )

    return Ops()


def make_random_array(tf, rng, dtype, shape):
    numbers = rng.integers(0, 200, shape)
    if dtype == "string":
        strings = [rng.bytes(length) for length in numbers.flat]
        return np.array(strings, object).reshape(shape)
    return np.asarray(numbers).astype(tf.as_dtype(dtype).as_numpy_dtype)


def format_slice_spec(shape, region):
    axes = (
        "-" if part == slice(None) else f"{part.start},{part.stop - part.start}" for part in region
    )
    return f"{' '.join(map(str, shape))} {':'.join(axes)}"


@pytest.mark.parametrize(("writer", "reader"), DIRECTIONS)
def test_every_dtype_round_trips_with_tensorflow(tf, ops, directory, writer, reader):
    rng = np.random.default_rng(1)
    cases = list(itertools.product(DTYPES, [(), (0, 3), (5, 7)]))
    names = [f"{dtype}/{shape}" for dtype, shape in cases]
    values = [make_random_array(tf, rng, *case) for case in cases]
    ops.save(writer, directory / "c", names, [""] * len(names), values)
    restored = ops.restore(reader, directory / "c", names, [""] * len(names), [d for d, _ in cases])
    for actual, value in zip(restored, values, strict=True):
        assert np.array(actual, value.dtype).tolist() == value.tolist()


def test_tensorflow_finds_keys_in_a_long_index(tf, ops, directory):
    names = [f"layer/{i}" for i in range(600)]
    ops.save("native", directory / "c", names, [""] * len(names), range(len(names)))
    reader = tf.train.load_checkpoint(str(directory / "c"))
    assert sorted(reader.get_variable_to_shape_map()) == sorted(names)
    assert [reader.get_tensor(name) for name in names] == list(range(len(names)))


@pytest.mark.parametrize("dtype", ["float32", "string"])
@pytest.mark.parametrize(("writer", "reader"), DIRECTIONS)
@pytest.mark.parametrize("merger", ["native", "stock"])
def test_slices_are_saved_merged_and_resliced(tf, ops, directory, writer, merger, reader, dtype):
    rng = np.random.default_rng(2)
    name, shape = b"odd\0name\xff", (9000, 3, 2)
    value = make_random_array(tf, rng, dtype, shape)
    rows, columns = [slice(0, 70), slice(70, 8500), slice(8500, 9000)], [slice(0, 1), slice(1, 3)]
    parts = [directory / "c_temp" / str(i) for i in range(len(rows))]
    for part, row in zip(parts, rows, strict=True):
        regions = [(row, column, slice(None)) for column in columns]
        ops.save(
            writer,
            part,
            [name] * 2,
            [format_slice_spec(shape, b) for b in regions],
            [value[b] for b in regions],
        )
    ops.merge(merger, parts, directory / "c")
    assert sorted(path.name for path in directory.iterdir()) == [
        *(f"c.data-0000{i}-of-00003" for i in range(3)),
        "c.index",
    ]

    def make_random_region():
        return tuple(slice(*sorted(rng.choice(length + 1, 2, replace=False))) for length in shape)

    regions = [make_random_region() for _ in range(4)]
    regions.append((slice(None),) * 3)
    if (reader, dtype) == ("stock", "string"):  # TensorFlow cannot re-slice string tensors.
        regions = list(itertools.product(rows, columns, [slice(None)]))
    specs = [format_slice_spec(shape, region) for region in regions]
    restored = ops.restore(
        reader, directory / "c", [name] * len(specs), specs, [dtype] * len(specs)
    )
    for actual, region in zip(restored, regions, strict=True):
        np.testing.assert_array_equal(actual, value[region])


def test_slice_is_restored_from_a_whole_tensor(ops, directory):
    value = np.arange(24).reshape(4, 6)
    ops.save("stock", directory / "c", ["v"], [""], [value])
    [actual] = ops.restore("native", directory / "c", ["v"], ["4 6 1,2:2,3"], ["int64"])
    np.testing.assert_array_equal(actual, value[1:3, 2:5])


@pytest.mark.parametrize("text", ["2 1,2", "2", "2 0,1:0,1", "2 -1,1", "2 0,1 ", "9" * 30 + " -"])
def test_error_quotes_a_malformed_slice_spec(tf, ops, directory, text):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f'"{text}" is not'):
        ops.save("native", directory / "c", ["v"], [text], [[1]])


def test_tensorflow_reads_an_interim_checkpoint(tf, ops, directory):
    """A directory at the data file's final path interrupts the overwrite, as a crash would."""
    ops.save("native", directory / "c", ["v"], [""], [1])
    (directory / "c.data-00000-of-00001").unlink()
    (directory / "c.data-00000-of-00001").mkdir()
    with pytest.raises(tf.errors.FailedPreconditionError, match="cannot rename"):
        ops.save("native", directory / "c", ["v"], [""], [2])
    assert ops.restore("stock", directory / "c", ["v"], [""], ["int32"]) == [2]


INVALID_CALLS = {
    "missing checkpoint": lambda ops, device, c: ops.restore(
        device, f"{c}x", ["v"], [""], ["int32"]
    ),
    "missing key": lambda ops, device, c: ops.restore(device, c, ["w"], [""], ["int32"]),
    "wrong dtype": lambda ops, device, c: ops.restore(device, c, ["v"], [""], ["float32"]),
    "wrong shape": lambda ops, device, c: ops.restore(device, c, ["v"], ["3 0,1"], ["int32"]),
    "missing slice": lambda ops, device, c: ops.restore(device, c, ["half"], [""], ["int32"]),
    "duplicate name": lambda ops, device, c: ops.save(device, c, ["v", "v"], ["", ""], [1, 2]),
    "wrong slice shape": lambda ops, device, c: ops.save(device, c, ["v"], ["4 0,3"], [[1, 2]]),
    "missing part": lambda ops, device, c: ops.merge(device, [c, f"{c}x"], f"{c}-merged"),
}


@pytest.mark.parametrize("case", INVALID_CALLS)
def test_error_classes_match_tensorflow(tf, ops, directory, case):
    ops.save("stock", directory / "c", ["v", "half"], ["", "4 0,2"], [[1, 2], [3, 4]])
    with pytest.raises(tf.errors.OpError) as actual:
        INVALID_CALLS[case](ops, "native", directory / "c")
    assert ops.restore("stock", directory / "c", ["v"], [""], ["int32"])[0].tolist() == [1, 2]
    with pytest.raises(actual.type):
        INVALID_CALLS[case](ops, "stock", directory / "c")


@pytest.mark.parametrize(("shard", "count"), [(0, 1), (12, 345), (123456, -1)])
def test_sharded_filename_matches_tensorflow(tf, run_on, testbed, shard, count):
    name = {"basename": "a/part", "shard": shard, "num_shards": count}
    actual, expected = (
        run_on(device, tf.raw_ops.ShardedFilename, **name)
        for device in (testbed.native, testbed.stock)
    )
    assert actual == expected


def test_merge_with_allow_missing_files_skips_missing_parts(ops, directory):
    ops.save("native", directory / "a", ["v"], [""], [5])
    ops.merge(
        "native", [directory / "b", directory / "a"], directory / "c", allow_missing_files=True
    )
    assert ops.restore("stock", directory / "c", ["v"], [""], ["int32"]) == [5]


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
def test_corruption_is_data_loss(tf, ops, directory, suffix):
    ops.save("stock", directory / "c", ["v"], [""], [np.arange(9)])
    with (directory / f"c.{suffix}").open("r+b") as file:
        file.write(b"\xff")
    with pytest.raises(tf.errors.DataLossError):
        ops.restore("native", directory / "c", ["v"], [""], ["int64"])


def test_a_relative_prefix_is_in_the_working_directory(ops, testbed):
    ops.save("native", "new/c", ["v"], [""], [3])
    assert ops.restore("stock", testbed.work / "new/c", ["v"], [""], ["int32"]) == [3]


def test_paths_outside_the_allowlist_are_denied(tf, ops, testbed, directory):
    ops.save("stock", testbed.outside / "c", ["v"], [""], [1])
    ops.save("stock", directory / "part", ["v"], [""], [2])
    before = {path: path.read_bytes() for path in testbed.outside.iterdir()}
    (directory / "link").symlink_to(testbed.outside)
    for path in before:
        (directory / path.name).symlink_to(path)

    def assert_denied(op, *arguments):
        with pytest.raises(tf.errors.PermissionDeniedError, match="--allow-dir"):
            op("fallback", *arguments)

    outside = testbed.outside / "c"
    for prefix in [
        outside,
        f"file://{outside}",
        "../outside/c",
        directory / "link/c",
        "ram://else/c",
    ]:
        assert_denied(ops.save, prefix, ["v"], [""], [3])
        assert_denied(ops.restore, prefix, ["v"], [""], ["int32"])
        assert_denied(ops.merge, [prefix], directory / "merged")
        assert_denied(ops.merge, [directory / "part"], prefix)
    assert_denied(ops.restore, directory / "c", ["v"], [""], ["int32"])
    ops.save(
        "fallback", directory / "c", ["v"], [""], [4]
    )  # Replaces the links, not their targets.
    assert {path: path.read_bytes() for path in testbed.outside.iterdir()} == before


def test_uri_prefix_uses_libtensorflow(tf, ops):
    ops.save("fallback", "ram://allowed/part", ["v", "s"], ["", ""], [[1, 2], "text"])
    ops.merge("fallback", ["ram://allowed/part"], "ram://allowed/c")
    numbers, text = ops.restore(
        "fallback", "ram://allowed/c", ["v", "s"], ["", ""], ["int32", "string"]
    )
    assert (numbers.tolist(), text) == ([1, 2], b"text")
    with pytest.raises(tf.errors.NotFoundError, match=r"SaveV2.*--libtensorflow"):
        ops.save("native", "ram://allowed/c", ["v"], [""], [1])


def test_a_program_saves_from_two_tasks_and_restores(tf, testbed, directory):
    def make(devices, value):
        variables = []
        for i, device in enumerate(devices):
            with tf.device(device):
                variables.append(tf.Variable(np.full((3, 4), value * (i + 1), np.float32)))
        return tf.train.Checkpoint(variables=variables)

    for _ in range(2):
        path = make([testbed.native, testbed.fallback], 1).write(str(directory / "c"))
    for devices in ([testbed.stock, testbed.stock], [testbed.fallback, testbed.native]):
        checkpoint = make(devices, 0)
        checkpoint.read(path).assert_consumed()
        assert [variable.numpy().sum() for variable in checkpoint.variables] == [12, 24]
