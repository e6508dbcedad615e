"""Where tensors live."""


def check_device(device: str | None) -> None:
    """Refuse a device that this build cannot compute on."""
    if device not in (None, "cpu", "auto"):
        raise ValueError(f"device {device!r} is not available: minigrad runs on 'cpu' (or 'auto')")
