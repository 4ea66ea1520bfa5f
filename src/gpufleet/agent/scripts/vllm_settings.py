"""Makes vLLM's config from the arguments of `vllm serve`, as that does before it loads anything."""

from __future__ import annotations

import argparse
import re
from typing import Any, NoReturn

LONGEST_FAULT = 1500


def _refuse(message: str) -> NoReturn:
    raise argparse.ArgumentError(None, message)


def parse(arguments: list[str]) -> argparse.Namespace:
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    command, parser = ServeSubcommand(), FlexibleArgumentParser()
    serve = command.subparser_init(parser.add_subparsers(dest="subparser"))
    parser.error = serve.error = _refuse
    args: argparse.Namespace = parser.parse_args(["serve", *arguments])
    command.validate(args)
    _check_parsers(args)
    args.model = args.model_tag
    return args


def _check_parsers(args: argparse.Namespace) -> None:
    """Its parser takes any name for these."""
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    if args.tool_parser_plugin:
        ToolParserManager.import_tool_parser(args.tool_parser_plugin)
    if args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
    for flag, name, known in (
        ("--tool-call-parser", args.tool_call_parser, ToolParserManager),
        ("--reasoning-parser", args.reasoning_parser, ReasoningParserManager),
        ("--reasoning-parser", args.structured_outputs_config.reasoning_parser, ReasoningParserManager),
    ):
        if name and name not in known.list_registered():
            _refuse(f"{flag} {name} is none of {', '.join(sorted(known.list_registered()))}")


def configure(arguments: list[str]) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    args = parse(arguments)
    return AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER, args.headless)


def main(arguments: list[str], with_model: bool) -> dict[str, str | None]:
    try:
        (configure if with_model else parse)(arguments)
    except SystemExit:
        return {"fault": "with these arguments it prints a text and exits"}
    except Exception as error:
        # pydantic adds all of the input, and a link to its own manual.
        text = re.sub(r"\[type=\w+, input_value=.*\]|For further information visit \S+", "", str(error))
        return {"fault": " ".join(text.split())[:LONGEST_FAULT] or type(error).__name__}
    return {"fault": None}
