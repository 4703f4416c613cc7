"""How a metric is written for people."""


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e6 or not value else f"{value:.3e}"
