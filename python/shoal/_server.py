"""Task servers, constructed with the arguments of tf.distribute.Server."""

import copy
import importlib.util
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from shoal import _native
from shoal._results import Code, Error

_Path = str | os.PathLike[str]


class Server(_native.Server):
    """A task server that implements TensorFlow's protocol.

    `server_or_cluster_def` is a dict of jobs, a tf.train.ClusterSpec, a ClusterDef, a cluster
    resolver, or a ServerDef or its bytes. The parameters after `start` are `shoal serve`'s flags.
    """

    def __new__(
        cls,
        server_or_cluster_def: Any,
        job_name: str | None = None,
        task_index: int | None = None,
        protocol: str | None = None,
        config: Any = None,
        start: bool = True,
        *,
        engine: Literal["auto", "native", "tensorflow"] = "auto",
        libtensorflow: _Path | None = None,
        allow: str | Iterable[str] = (),
        allow_dirs: _Path | Iterable[_Path] = (),
        allow_users: str | int | Iterable[str | int] = (),
    ) -> Self:
        if protocol not in (None, "", "grpc"):
            raise Error(Code.INVALID_ARGUMENT, f"protocol is {protocol!r}, expected 'grpc'")
        if task_index is not None and task_index < 0:
            raise Error(
                Code.INVALID_ARGUMENT, f"task_index is {task_index}, and must not be negative"
            )
        definition = _serialize_definition(server_or_cluster_def, job_name, task_index, config)
        server = super().__new__(
            cls,
            definition,
            isinstance(definition, str),
            job_name,
            -1 if task_index is None else task_index,
            engine,
            os.fspath(libtensorflow) if libtensorflow else _find_libtensorflow(),
            _encode_strings(allow),
            _encode_strings(allow_dirs),
            _encode_users(allow_users),
        )
        if start:
            server.start()
        return server


def _serialize_definition(
    source: Any, job_name: str | None, task_index: int | None, config: Any
) -> bytes | str:
    """Returns a serialized ServerDef, or a cluster spec as JSON.

    TensorFlow's classes are detected by their attributes, to avoid importing TensorFlow.
    """
    if isinstance(source, bytes):
        if (job_name, task_index, config) != (None, None, None):
            raise Error(
                Code.INVALID_ARGUMENT,
                "job_name, task_index and config must be None with a serialized ServerDef",
            )
        return source
    if hasattr(source, "job_name"):
        definition = copy.deepcopy(source)
    elif config is None:
        try:
            return json.dumps(_get_jobs(source))
        except TypeError as error:
            raise Error(Code.INVALID_ARGUMENT, f"invalid cluster: {error}") from None
    else:
        # Only a ServerDef can carry a config. A caller with a config has already imported
        # TensorFlow.
        train = importlib.import_module("tensorflow").train
        definition = train.ServerDef(cluster=train.ClusterSpec(_get_jobs(source)).as_cluster_def())
    if job_name is not None:
        definition.job_name = job_name
    elif not definition.job_name and len(definition.cluster.job) == 1:
        definition.job_name = definition.cluster.job[0].name
    if task_index is not None:
        definition.task_index = task_index
    if config is not None:
        definition.default_session_config.MergeFrom(config)
    return bytes(definition.SerializeToString())


def _get_jobs(cluster: Any) -> dict[str, Any]:
    if hasattr(cluster, "cluster_spec"):
        cluster = cluster.cluster_spec()
    if hasattr(cluster, "as_dict"):
        return dict(cluster.as_dict())
    if hasattr(cluster, "job"):
        return {job.name: dict(job.tasks) for job in cluster.job}
    if isinstance(cluster, Mapping):
        return dict(cluster)
    raise Error(
        Code.INVALID_ARGUMENT,
        "server_or_cluster_def must be a dict, a ClusterSpec or a ServerDef, "
        f"not a {type(cluster).__name__}",
    )


def _encode_strings(values: _Path | Iterable[_Path]) -> tuple[bytes, ...]:
    return tuple(map(os.fsencode, [values] if isinstance(values, str | os.PathLike) else values))


def _encode_users(users: str | int | Iterable[str | int]) -> tuple[bytes, ...]:
    user_list = [users] if isinstance(users, str | int) else users
    return _encode_strings(str(user) if isinstance(user, int) else user for user in user_list)


def _find_libtensorflow() -> str | None:
    """Returns the directory of the importable TensorFlow, or None for the C library's search."""
    spec = None if os.environ.get("SHOAL_LIBTENSORFLOW") else importlib.util.find_spec("tensorflow")
    return os.path.dirname(spec.origin) if spec is not None and spec.origin is not None else None
