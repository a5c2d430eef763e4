"""YAML as OmegaConf reads it, without the numbers that people did not mean."""

import math
import re
from typing import Any

import yaml
from omegaconf._yaml import get_yaml_loader

from evtrain.errors import ConfigurationError, describe
from evtrain.values import MAX_NESTING

MAX_NODES = 50_000  # with aliases expanded
_TAG = "tag:yaml.org,2002:"


class _Loader(get_yaml_loader(max_yaml_expanded_nodes=None)):  # type: ignore[misc]
    def construct_number(self, node: yaml.ScalarNode) -> Any:
        """`010` is not 8, `16:9` not 969 and `12e345` not infinity: they stay as written."""
        if re.fullmatch(r"[-+]?0[\d_]+|.*:.*", node.value):
            return node.value
        if node.tag == f"{_TAG}int":
            return self.construct_yaml_int(node)
        number = self.construct_yaml_float(node)
        return node.value if math.isinf(number) and "inf" not in node.value.lower() else number


_Loader.add_constructor(f"{_TAG}int", _Loader.construct_number)
_Loader.add_constructor(f"{_TAG}float", _Loader.construct_number)
_Loader.add_constructor(
    f"{_TAG}python/tuple", lambda own, node: (*own.construct_sequence(node, True),)
)


class _Dumper(yaml.SafeDumper):
    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers  # so that the text "1e-3" is quoted

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(
    tuple, lambda own, items: own.represent_sequence(f"{_TAG}python/tuple", items, True)
)


def _check_limits(text: str, source: str) -> None:
    """On the parser's events, before anything recursive sees the document."""
    count, anchors = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchors[anchor] = count - before
        if isinstance(event, yaml.NodeEvent):
            count += anchors.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_NESTING or count > MAX_NODES:
            limit = (
                f"{MAX_NODES:,} values" if count > MAX_NODES else f"{MAX_NESTING} levels of nesting"
            )
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise ConfigurationError(f"{source}, line {line}: past the limit of {limit}.")


def parse(text: str, source: str) -> Any:
    try:
        _check_limits(text, source)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        lines = text.splitlines()
        shown = lines[min(mark.line, len(lines) - 1)].strip()[:80] if mark and lines else ""
        where = f"{source}, line {mark.line + 1}, at `{shown}`" if mark else source
        context = f" ({error.context})" if error.context else ""
        near = "".join(lines[max(0, mark.line - 1) : mark.line + 1]) if mark else ""
        hint = " Use plain spaces: a tab or a no-break space is here." * bool({*"\t\xa0"} & {*near})
        raise ConfigurationError(f"{where}: {error.problem}{context}.{hint}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        if isinstance(error, ConfigurationError):
            raise
        raise ConfigurationError(f"{source}: {' '.join(str(error).split())}") from None
    except (LookupError, AttributeError, TypeError) as error:  # PyYAML trusts a tag
        raise ConfigurationError(
            f"{source}: a value does not fit the !!tag before it. {describe(error)}"
        ) from None


def dump(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
