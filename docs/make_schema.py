"""`make docs` writes the JSON Schema of a config, with the descriptions of the manual."""

import json
import re
from pathlib import Path
from typing import Any

from prefect_reprise.starter import FOLDER
from rank_runtime.config.schema import Job
from rank_runtime.config.script import Script

TARGET = FOLDER / "reprise.schema.json"
_REFERENCE = {"type": "string", "pattern": r"\$\{|^\?\?\?$"}
_ALSO_ACCEPT_STRINGS = ("time", "mem_gb", "signal")
_FAIRCHEM_KEYS = {
    "job": ["metadata", "graph_parallel"],
    "job.scheduler": ["rdzv_backend", "rdzv_endpoint", "run_id", "use_ray", "ray_cluster"],
}


def _descriptions(page: str, section: str) -> dict[str, str]:
    """Return the description of each dotted key, from the tables of a docs page."""
    rows = re.findall(
        r"^\| (`.*?) \|(?:.*\|)? ([^|]+) \|$", (Path(__file__).parent / page).read_text(), re.MULTILINE
    )
    return {
        f"{section}.{key}": re.sub(r"\[(.*?)\]\(.*?\)", r"\1", text)
        for keys, text in rows
        for key in re.findall("`(.*?)`", keys)
    }


def _input_schema(
    node: dict[str, Any], key: str, definitions: dict[str, Any], descriptions: dict[str, str]
) -> dict[str, Any]:
    """Widen pydantic's schema of a parsed value to all the forms in which a user may write it."""
    forms = [_REFERENCE]
    for form in node.get("anyOf", [node]):
        form = definitions[form["$ref"].rpartition("/")[2]] if "$ref" in form else form
        if "properties" in form:
            known = {
                name: _input_schema(each, f"{key}.{name}", definitions, descriptions)
                for name, each in form["properties"].items()
            }
            properties = known | {name: {} for name in _FAIRCHEM_KEYS.get(key, [])}
            kinds = ["object", "null", *(["boolean"] if key == "job.wandb" else [])]
            forms.append({"type": kinds, "properties": properties, "additionalProperties": False})
        elif "enum" in form:
            forms += [
                {"enum": form["enum"]},
                {"type": "string", "pattern": _case_insensitive_pattern(form["enum"])},
            ]
        elif form.get("type") in ("array", "object"):
            forms.append({"type": [form["type"], "null", *(["string"] if form["type"] == "array" else [])]})
        elif form.get("type") == "string":
            forms.append(
                {
                    "type": [
                        "string",
                        "integer",
                        *(["array"] if key.endswith(("partition", "exclude")) else []),
                    ]
                }
            )
        else:
            forms.append({name: value for name, value in form.items() if name not in ("title", "default")})
    if key.rpartition(".")[2] in _ALSO_ACCEPT_STRINGS:
        forms.append({"type": "string"})
    default = {} if isinstance(node.get("default"), dict | None) else {"default": node["default"]}
    return {**({"description": descriptions[key]} if key in descriptions else {}), **default, "anyOf": forms}


def _case_insensitive_pattern(choices: list[str]) -> str:
    spelled = ("".join(f"[{letter.lower()}{letter.upper()}]" for letter in choice) for choice in choices)
    return f"^({'|'.join(spelled)})$"


def config_schema() -> str:
    """Return the text of the schema file."""
    descriptions = _descriptions("reference/config.md", "job") | _descriptions("how-to/scripts.md", "script")
    sections = {}
    for name, model in (("job", Job), ("script", Script)):
        schema = model.model_json_schema()
        sections[name] = _input_schema(schema, name, schema.get("$defs", {}), descriptions)
    target = {
        "properties": {"_target_": {"type": "string", "description": "The class, as in my_module.Trainer."}}
    }
    whole = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A Reprise config",
        "type": "object",
        "properties": {**sections, "runner": target, "reducer": target, "evaluator": target},
    }
    return json.dumps(whole, separators=(",", ":")) + "\n"


if __name__ == "__main__":
    TARGET.write_text(config_schema())
