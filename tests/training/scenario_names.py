"""The names of the scenarios in scenarios.py, importable without TensorFlow."""

OPTIMIZERS = {
    f"{generation}{name}": (f"{generation}{kind}", settings)
    for generation in ("", "legacy.")
    for name, kind, settings in [
        ("sgd", "SGD", {}),
        ("momentum", "SGD", {"momentum": 0.9, "nesterov": True}),
        ("adam", "Adam", {}),
        ("adagrad", "Adagrad", {}),
        ("rmsprop", "RMSprop", {"momentum": 0.5}),
        ("ftrl", "Ftrl", {"l1_regularization_strength": 0.001}),
    ]
}

SCENARIOS = [
    *OPTIMIZERS,
    "adadelta_on_a_schedule",
    "clipped_adamw",
    "sparse_lookups",
    "fit",
    "checkpoint",
    "saved_model",
    "keras_3",
    "session_resources",
    "session_references",
    "monitored_session",
    "lstm",
    "layer_on_a_ps",
    "hash_table",
]
