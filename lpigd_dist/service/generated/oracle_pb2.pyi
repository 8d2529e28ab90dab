from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    KIND_UNSPECIFIED: _ClassVar[Kind]
    KIND_SIMULATOR: _ClassVar[Kind]
    KIND_GRADIENT: _ClassVar[Kind]

class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATUS_UNSPECIFIED: _ClassVar[Status]
    STATUS_OK: _ClassVar[Status]
    STATUS_ERROR: _ClassVar[Status]
    STATUS_INVALID: _ClassVar[Status]
    STATUS_BUSY: _ClassVar[Status]
    STATUS_CRASH: _ClassVar[Status]
    STATUS_TIMEOUT: _ClassVar[Status]
    STATUS_OUT_OF_RANGE: _ClassVar[Status]
    STATUS_SKIPPED: _ClassVar[Status]
KIND_UNSPECIFIED: Kind
KIND_SIMULATOR: Kind
KIND_GRADIENT: Kind
STATUS_UNSPECIFIED: Status
STATUS_OK: Status
STATUS_ERROR: Status
STATUS_INVALID: Status
STATUS_BUSY: Status
STATUS_CRASH: Status
STATUS_TIMEOUT: Status
STATUS_OUT_OF_RANGE: Status
STATUS_SKIPPED: Status

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Description(_message.Message):
    __slots__ = ("kind", "inputs", "outputs", "parameters", "along", "fingerprint", "capacity", "limits", "instance", "heartbeat_seconds")
    KIND_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    ALONG_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    kind: Kind
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    parameters: _containers.RepeatedCompositeFieldContainer[Parameter]
    along: _containers.RepeatedCompositeFieldContainer[Input]
    fingerprint: str
    capacity: int
    limits: Limits
    instance: str
    heartbeat_seconds: float
    def __init__(self, kind: _Optional[_Union[Kind, str]] = ..., inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ..., outputs: _Optional[_Iterable[str]] = ..., parameters: _Optional[_Iterable[_Union[Parameter, _Mapping]]] = ..., along: _Optional[_Iterable[_Union[Input, _Mapping]]] = ..., fingerprint: _Optional[str] = ..., capacity: _Optional[int] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., instance: _Optional[str] = ..., heartbeat_seconds: _Optional[float] = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ("name", "min", "max", "categories")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    CATEGORIES_FIELD_NUMBER: _ClassVar[int]
    name: str
    min: float
    max: float
    categories: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., min: _Optional[float] = ..., max: _Optional[float] = ..., categories: _Optional[_Iterable[str]] = ...) -> None: ...

class Parameter(_message.Message):
    __slots__ = ("name", "start", "min", "max", "log", "format", "prior")
    NAME_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    PRIOR_FIELD_NUMBER: _ClassVar[int]
    name: str
    start: float
    min: float
    max: float
    log: bool
    format: str
    prior: Prior
    def __init__(self, name: _Optional[str] = ..., start: _Optional[float] = ..., min: _Optional[float] = ..., max: _Optional[float] = ..., log: bool = ..., format: _Optional[str] = ..., prior: _Optional[_Union[Prior, _Mapping]] = ...) -> None: ...

class Prior(_message.Message):
    __slots__ = ("mean", "sd")
    MEAN_FIELD_NUMBER: _ClassVar[int]
    SD_FIELD_NUMBER: _ClassVar[int]
    mean: float
    sd: float
    def __init__(self, mean: _Optional[float] = ..., sd: _Optional[float] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("batch_bytes", "batch_calls", "batch_values")
    BATCH_BYTES_FIELD_NUMBER: _ClassVar[int]
    BATCH_CALLS_FIELD_NUMBER: _ClassVar[int]
    BATCH_VALUES_FIELD_NUMBER: _ClassVar[int]
    batch_bytes: int
    batch_calls: int
    batch_values: int
    def __init__(self, batch_bytes: _Optional[int] = ..., batch_calls: _Optional[int] = ..., batch_values: _Optional[int] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("inputs", "parameters", "x", "thetas", "theta_index", "along", "lines", "along_values", "fingerprint", "repeat", "timeout", "heartbeat")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    THETAS_FIELD_NUMBER: _ClassVar[int]
    THETA_INDEX_FIELD_NUMBER: _ClassVar[int]
    ALONG_FIELD_NUMBER: _ClassVar[int]
    LINES_FIELD_NUMBER: _ClassVar[int]
    ALONG_VALUES_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    REPEAT_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedScalarFieldContainer[str]
    parameters: _containers.RepeatedScalarFieldContainer[str]
    x: _containers.RepeatedScalarFieldContainer[float]
    thetas: _containers.RepeatedScalarFieldContainer[float]
    theta_index: _containers.RepeatedScalarFieldContainer[int]
    along: _containers.RepeatedScalarFieldContainer[str]
    lines: _containers.RepeatedScalarFieldContainer[int]
    along_values: _containers.RepeatedScalarFieldContainer[float]
    fingerprint: str
    repeat: int
    timeout: float
    heartbeat: bool
    def __init__(self, inputs: _Optional[_Iterable[str]] = ..., parameters: _Optional[_Iterable[str]] = ..., x: _Optional[_Iterable[float]] = ..., thetas: _Optional[_Iterable[float]] = ..., theta_index: _Optional[_Iterable[int]] = ..., along: _Optional[_Iterable[str]] = ..., lines: _Optional[_Iterable[int]] = ..., along_values: _Optional[_Iterable[float]] = ..., fingerprint: _Optional[str] = ..., repeat: _Optional[int] = ..., timeout: _Optional[float] = ..., heartbeat: bool = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("statuses", "values", "jacobian_calls", "jacobians", "messages", "seconds", "last")
    STATUSES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    JACOBIAN_CALLS_FIELD_NUMBER: _ClassVar[int]
    JACOBIANS_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    statuses: _containers.RepeatedScalarFieldContainer[Status]
    values: _containers.RepeatedScalarFieldContainer[float]
    jacobian_calls: _containers.RepeatedScalarFieldContainer[int]
    jacobians: _containers.RepeatedScalarFieldContainer[float]
    messages: _containers.RepeatedScalarFieldContainer[str]
    seconds: float
    last: bool
    def __init__(self, statuses: _Optional[_Iterable[_Union[Status, str]]] = ..., values: _Optional[_Iterable[float]] = ..., jacobian_calls: _Optional[_Iterable[int]] = ..., jacobians: _Optional[_Iterable[float]] = ..., messages: _Optional[_Iterable[str]] = ..., seconds: _Optional[float] = ..., last: bool = ...) -> None: ...
