"""How amounts and kinds look, wherever they are shown."""

# From Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
COLOURS = {
    "parameter": "#0072B2",
    "gradient": "#E69F00",
    "activation": "#009E73",
    "optimizer": "#CC79A7",
    "other": "#999999",
}
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


def unit_for(size: float) -> tuple[int, str]:
    """The largest unit in which ``size`` is about 1 or more, and its length in bytes."""
    power = 0
    while power < len(_UNITS) - 1 and abs(size) >= 999.5 * 1024**power:
        power += 1
    return 1024**power, _UNITS[power]


def format_bytes(size: float) -> str:
    """Three significant digits and a binary unit, such as ``1.5 MiB``."""
    scale, unit = unit_for(size)
    return f"{size / scale:.3g} {unit}"


def format_time(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
