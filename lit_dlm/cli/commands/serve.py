"""Serve a model over the OpenAI API, on one device.

Any other flag is a setting of the sampler, such as --temperature 0.7, for requests that do not give their own.
--model.* and --trainer.* are as in `predict`.
"""

import ipaddress
import logging
import os
import signal
import socket
from argparse import Namespace

import uvicorn

from lit_dlm.cli.flags import Flags, split_model_flags
from lit_dlm.errors import UserError, require
from lit_dlm.runs.setting_up import set_up_on_device
from lit_dlm.serving.app import create_app

log = logging.getLogger(__name__)

KEY_VARIABLE = "LIT_DLM_API_KEY"
COUNTS = {
    "--batch_size": (64, "How many answers are decoded at once."),
    "--max_queue": (256, "How many more may wait. Further requests get a 429."),
    "--max_tokens": (None, "For requests that give none. By default the rest of the context, and 16 for completions."),
    "--cache_tokens": (None, "A fixed size for the cache. By default it grows with the answers under way."),
    "--drain_seconds": (60, "How long requests may go on after SIGTERM or Ctrl-C."),
}
OWN_FLAGS = ("--host", "--port", "--name", "--api_key", *COUNTS)


def main(args: list[str]) -> None:
    options, model_arguments = _parse(args[1:])
    with _bound(options.host, options.port) as listener:  # before the model loads, which may take minutes
        model = set_up_on_device([f"--ckpt_path={options.model}", *model_arguments]).model
        engine = model.engine(batch_size=options.batch_size, cache_tokens=options.cache_tokens)
        engine.answer([[0]], {"max_new_tokens": 2})  # so that the first request does not wait for the kernels
        name, limits = options.name or options.model, {"max_queue": options.max_queue, "max_tokens": options.max_tokens}
        app = create_app(model, engine, name, api_key=options.api_key, **limits)
        config = uvicorn.Config(
            app, log_level="warning", ws="none", timeout_keep_alive=75, timeout_graceful_shutdown=options.drain_seconds
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has drained.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        listener.listen()
        host, port = listener.getsockname()[:2]
        if not options.api_key and not ipaddress.ip_address(host).is_loopback:
            log.warning(f"Whoever can reach this machine can use the model. Set {KEY_VARIABLE} or --api_key.")
        log.info(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        server.run([listener])
    log.info("Stopped.")


def _bound(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}. See --host and --port.") from error
    return listener


def _parse(args: list[str]) -> tuple[Namespace, list[str]]:
    parser = Flags("serve", __doc__, usage="%(prog)s MODEL [--key value ...]")
    add = parser.add_argument
    add("model", metavar="MODEL", help="A run folder, model folder, checkpoint or Hub name.")
    add("--host", default="127.0.0.1", help="By default only this machine can connect.")
    add("--port", type=int, default=8000, help="0 takes any free one.")
    add("--name", help="The model's name in the API. By default MODEL.")
    add(
        "--api_key", default=os.environ.get(KEY_VARIABLE), help=f"By default ${KEY_VARIABLE}, which `ps` does not show."
    )
    for flag, (default, text) in COUNTS.items():
        add(flag, type=int, default=default, metavar="N", help=text + f" Default: {default}." * bool(default))
    own, positional, others = split_model_flags(args, OWN_FLAGS, switches=())
    options = parser.read([*own, "--", *positional] if positional else own)
    require(0 <= options.port < 2**16, f"--port must be from 0 to 65535, not {options.port}.")
    require(options.api_key is None or options.api_key.strip(), f"The key is empty: give one, or unset {KEY_VARIABLE}.")
    options.api_key = options.api_key and options.api_key.strip()
    for flag in COUNTS:
        value, least = getattr(options, flag[2:]), int(flag != "--max_queue")
        require(value is None or value >= least, f"{flag} must be at least {least}, not {value}.")
    for flag in others:
        require(".max_new_tokens=" not in flag, "A server's default length is set with --max_tokens.")
    return options, others
