"""TF1 Sessions in a chief that starts no server. Writes its observations to results.json."""

import contextlib
import json
import os

import tensorflow.compat.v1 as tf
from polling import wait_until
from tensorflow.python.client import timeline

CLUSTER = json.loads(os.environ["TF_CONFIG"])["cluster"]
TARGET = f"grpc://{CLUSTER['worker'][0]}"


def count_in_table(container="", is_isolated=False, **table_options):
    """Increments a table entry in a new session, and returns the new value."""
    config = tf.ConfigProto(isolate_session_state=is_isolated)
    with tf.Session(TARGET, tf.Graph(), config) as session, tf.device("/job:ps"):
        table = tf.raw_ops.MutableHashTableV2(
            key_dtype=tf.int32, value_dtype=tf.int32, container=container, **table_options
        )
        count = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=1, default_value=0)
        session.run(tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=1, values=count + 1))
        return int(session.run(count))


def check_reset():
    def count_in_containers():
        return [count_in_table(name, shared_name="reset") for name in ("", "named")]

    counts = [count_in_containers()]
    for containers in (None, ["named"]):
        tf.Session.reset(TARGET, containers)
        counts.append(count_in_containers())
    return counts


def check_sharing():
    return {
        "private": [count_in_table() for _ in range(2)],
        "by node name": [count_in_table(use_node_name_sharing=True) for _ in range(2)],
        "isolated": [count_in_table("", flag, shared_name="a") for flag in (False, True, False)],
    }


def draw_samples(device):
    """Draws from a native op and from two equal ops in libtensorflow, with varying fetches."""
    with tf.Session(TARGET, tf.Graph()) as session, tf.device(device):
        seeds = {"seed": 1, "seed2": 2}
        draws = [tf.raw_ops.RandomUniform(shape=[2], dtype=tf.float32, **seeds)]
        draws += [tf.raw_ops.RandomShuffle(value=tf.range(9), **seeds) for _ in range(2)]
        samples = [*map(session.run, draws), *session.run(draws)]
        return [sample.tolist() for sample in samples]


def list_jobs(target, filters=()):
    with tf.Session(target, tf.Graph(), tf.ConfigProto(device_filters=filters)) as session:
        return sorted(
            {tf.DeviceSpec.from_string(device.name).job for device in session.list_devices()}
        )


def check_devices():
    """Starts the chief's server, and returns the jobs that sessions on each master can use."""

    def try_list_jobs_with_chief():
        """The worker's channel to the chief backs off after the resets failed to connect."""
        with contextlib.suppress(tf.errors.UnavailableError):
            return list_jobs(TARGET, ["/job:chief"])

    server = tf.distribute.Server(CLUSTER, "chief", 0)
    jobs_with_chief = wait_until(try_list_jobs_with_chief, "the worker connects to the chief")
    return [list_jobs(TARGET), jobs_with_chief, list_jobs(server.target)]


def check_trace():
    with tf.Session(TARGET, tf.Graph()) as session, tf.device("/job:ps"):
        weights, step = tf.Variable([1.0, 2.0]), tf.placeholder(tf.float32, [2])
        product = tf.multiply(tf.subtract(step, weights, name="difference"), step, name="product")
        session.run(weights.initializer)
        metadata = tf.RunMetadata()
        options = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE)
        session.run(product, {step: [3, 4]}, options, metadata)
    (nodes,) = (
        {node.node_name: node for node in device.node_stats}
        for device in metadata.step_stats.dev_stats
        if device.device.startswith("/job:ps")
    )
    trace = timeline.Timeline(metadata.step_stats).generate_chrome_trace_format(show_memory=True)
    events = [event for event in json.loads(trace)["traceEvents"] if event["ph"] == "X"]
    return {
        "ops": {event["args"]["name"]: event["name"] for event in events},
        "output_bytes": [
            output.tensor_description.allocation_description.requested_bytes
            for output in nodes["product"].output
        ],
        "start_seconds": nodes["product"].all_start_micros / 1e6,
    }


if __name__ == "__main__":
    tf.disable_eager_execution()
    results = {
        "reset": check_reset(),
        "sharing": check_sharing(),
        "samples": [draw_samples(device) for device in ("/job:worker", "/job:ps", "/job:ps")],
        "trace": check_trace(),
    }
    results["devices"] = check_devices()
    with open("results.json", "w") as file:
        json.dump(results, file)
