"""The `segsprout` command: the Typer application and its error handling.

Each command imports its job only when it runs, so that `--help` loads no numerical library.
"""

import atexit
import errno
import gc
import io
import os
import sys

import typer

from segsprout import __version__
from segsprout.cli.check import check
from segsprout.cli.demo import demo
from segsprout.cli.export import export
from segsprout.cli.measure import measure
from segsprout.cli.overview import overview
from segsprout.cli.run import apply, distill, run
from segsprout.cli.score import score
from segsprout.cli.studio import studio
from segsprout.cli.suggest import suggest
from segsprout.core.errors import SegsproutError
from segsprout.core.text import escape_control_characters

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
# Typer names each command after its function, and shows the docstring as its help.
app.command()(demo)
app.command()(run)
app.command()(studio)
app.command()(apply)
app.command()(distill)
app.command()(check)
app.command()(suggest)
app.command()(score)
app.command()(measure)
app.command()(export)
app.command()(overview)


@app.callback()
def _describe_program() -> None:
    """A semantic mask for every image from a few masks, scribbles or tags.

    Exit status: 0 done, 1 error, 2 wrong usage, 3 done but some images were unreadable, 130 interrupted.
    --version shows the release.
    """


def main() -> None:
    """Run the command in `sys.argv`. An expected error ends it with one message, no traceback, and exit status 1."""
    # As a Typer option, this would load Typer's validators before every command's help, and double its time.
    if sys.argv[1:] == ["--version"]:
        print(f"segsprout {__version__}")
        return
    _configure_process()
    try:
        app()
    except SegsproutError as error:
        sys.exit("\n".join(map(escape_control_characters, f"Error: {error}".split("\n"))))
    except OSError as error:
        sys.exit(escape_control_characters(_format_os_error(error)))
    except MemoryError:
        sys.exit("Error: Memory ran out. Run the same command again with fewer --workers: finished masks are kept.")


def _configure_process() -> None:
    """Apply the process-wide settings that suit the command, and that a library must not impose on its caller."""
    # A name may contain characters that the output encoding lacks, as when stdout is a file on Windows.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Work is parallelized over images, so the libraries' thread pools would oversubscribe the cores.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"):
        os.environ.setdefault(variable, "1")
    # Nearly every object belongs to a library and lives until exit. Collecting them costs a third of a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _format_os_error(error: OSError) -> str:
    """Return a message that names the file, the cause and what to do."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        hint = "Free some disk space, and run the same command again: finished masks are kept."
    else:
        hint = "Check the path and its permissions."
    return f"Error: {error.filename or 'A file'} cannot be used: {error.strerror or error}. {hint}"
