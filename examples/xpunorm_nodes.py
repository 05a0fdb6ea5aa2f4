"""Copy this file into ComfyUI's custom_nodes folder."""

from importlib.util import find_spec

from comfy_extras.nodes_torch_compile import TorchCompileModel

import xpunorm

if find_spec("comfy_kitchen"):  # an older ComfyUI has none
    xpunorm.comfy.register()


class XpunormCompile:
    CATEGORY, FUNCTION, RETURN_TYPES = "xpunorm", "compile", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, object]:
        return {"required": {"model": ("MODEL",)}}

    def compile(self, model: object) -> tuple[object]:
        return TorchCompileModel.execute(model, "xpunorm").args


NODE_CLASS_MAPPINGS = {"XpunormCompile": XpunormCompile}
NODE_DISPLAY_NAME_MAPPINGS = {"XpunormCompile": "Compile with xpunorm"}
