"""`segsprout studio`."""

from typing import Annotated, Any

import typer

from segsprout.cli.options import (
    EXECUTION_FLAGS,
    IMAGE_FLAGS,
    LABEL_FLAGS,
    MEASUREMENT_FLAGS,
    METHOD_FLAGS,
    ImagesArgument,
    OutputOption,
    add_flags,
)


@add_flags(LABEL_FLAGS, METHOD_FLAGS, MEASUREMENT_FLAGS, EXECUTION_FLAGS, IMAGE_FLAGS)
def studio(
    images: ImagesArgument,
    out: OutputOption,
    port: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=65535, help="[default: 8377, or any that is free]")
    ] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
    **options: Any,
) -> None:
    """Label images in your browser, and watch the masks follow each stroke.

    Labels are saved as you draw, in DIR/studio. Any later run into DIR trains on them.
    """
    from segsprout.studio import serve

    def print_address(address: str) -> None:
        print(f"The studio is at {address}\nLabels are saved in {out / 'studio'}. Ctrl+C stops it.", flush=True)

    serve(images, out, port=port, browser=not no_browser, announce=print_address, **options)
