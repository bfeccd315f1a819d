"""A report written to a file, in the format that its suffix names."""

from collections.abc import Callable, Sequence
from pathlib import Path

from layerprof.report.formats import as_csv
from layerprof.report.page import as_markdown_page, as_page
from layerprof.results.row import Row
from layerprof.spec.errors import UsageError

Render = Callable[[Sequence[Row]], bytes]


def _text(render: Callable[[Sequence[Row]], str]) -> Render:
    return lambda rows: f"{render(rows)}\n".encode(errors="replace")


def _image(format: str) -> Render:
    def render(rows: Sequence[Row]) -> bytes:
        from layerprof.report.charts import chart

        return chart(rows).to_bytes(format)

    return render


RENDERERS = {
    ".html": _text(as_page),
    ".png": _image("png"),
    ".svg": _image("svg"),
    ".md": _text(as_markdown_page),
    ".csv": _text(as_csv),
}


def export(rows: Sequence[Row], path: Path) -> None:
    if (render := RENDERERS.get(path.suffix.lower())) is None:
        raise UsageError(
            f"cannot tell the format of {path}; end it in one of {' '.join(RENDERERS)}"
        )
    content = render(rows)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
