"""Write the layout of TFLite's tables as data, from the classes that flatc generated for the installed LiteRT."""

import ast
import inspect
import json
import re
from pathlib import Path
from typing import Any

from ai_edge_litert import schema_py_generated as generated

DESTINATION = Path(__file__).parent.parent / "gir" / "dialects" / "tflite" / "format" / "schema.json"
UNIONS = ("BuiltinOptions", "BuiltinOptions2", "QuantizationDetails", "SparseIndexVector")
# The generated classes do not say which enumeration a field has.
ENUMERATED = {
    "Padding": r".*\.padding",
    "ActivationFunctionType": r".*\.fused_activation_function",
    "MirrorPadMode": r"MirrorPadOptions\.mode",
    "FullyConnectedOptionsWeightsFormat": r".*\.weights_format",
    "LSTMKernelType": r".*\.kernel_type",
    "TensorType": r"(Tensor|VariantSubType)\.type|.*\.(\w*out_type|output_type|\w+_data_type|\w+_dtype|\w+_bias_type)",
}
SOURCE = inspect.getsource(generated)
CLASSES = {text.partition("(")[0]: text for text in SOURCE.split("\nclass ")[1:]}


def members(name: str) -> dict[str, int]:
    return {member: code for member, code in vars(getattr(generated, name)).items() if not member.startswith("_")}


def pointee(table: str, field: str) -> str:
    """What a field that is an offset leads to, going by its accessor."""
    parameters, body = re.findall(rf"def {field}\((self.*?)\):\n(.*?)\n\n", CLASSES[table], re.DOTALL)[0]
    if "_tab.Union(" in body:
        return "|" + re.findall(rf"(\w+)Creator\(self\.\w+, \w+\.{field}\(\)\)", CLASSES[f"{table}T"])[0]
    tables, numbers = re.findall(r"obj = (\w+)\(\)", body), re.findall(r"Get\(flatbuffers\S+\.(\w+)Flags", body)
    item = tables[0] if tables else numbers[0].lower() if numbers else "string"
    return f"[{item}]" if "j" in parameters else item


def layout(table: str, text: str) -> dict[str, Any]:
    """The number of slots, deprecated ones too, and each field's slot, kind, default and enumeration."""
    fields = {}
    adder = rf"def {table}Add(\w+)\(.*\n\s+builder\.Prepend(\w+)Slot\((\d+), .*, (\S+)\)\n"
    for field, kind, slot, default in re.findall(adder, text):
        name = re.sub(r"(?<!^)(?=[A-Z])", "_", field).lower()
        if kind == "UOffsetTRelative":
            fields[name] = [int(slot), pointee(table, field), None, None]
            if fields[name][1].startswith("|"):
                del fields[f"{name}_type"]  # A union's member is named in the slot before it.
        else:
            enumeration = next((enum for enum, at in ENUMERATED.items() if re.fullmatch(at, f"{table}.{name}")), None)
            fields[name] = [int(slot), kind.lower(), ast.literal_eval(default), enumeration]
    return {"slots": int(re.findall(r"StartObject\((\d+)\)", text)[0]), "fields": fields}


def main() -> None:
    sections = {
        "enums": {name: members(name) for name in ("BuiltinOperator", *UNIONS, *ENUMERATED)},
        "tables": {name: layout(name, text) for name, text in CLASSES.items() if f"def {name}Start(" in text},
    }
    lines = {
        title: ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        for title, entries in sections.items()
    }
    DESTINATION.write_text("{" + ",\n".join(f'"{title}": {{\n{text}\n}}' for title, text in lines.items()) + "}\n")


if __name__ == "__main__":
    main()
