"""From `--chat-template` to the source of a Jinja template."""

from pathlib import Path

from atoll.core.errors import UserError
from atoll.models.gguf.locate import is_gguf
from atoll.models.loading import hub, source
from atoll.models.loading.presets import PRESETS

MAX_TEMPLATE_BYTES = 500_000
_MAX_SETTINGS_BYTES = 50_000_000


def read_chat_template(given: str, trust_remote_code: bool = False) -> str:
    """`given` is a Jinja file, a JSON file with a `chat_template`, a model, or the template itself."""
    if "{{" in given or "{%" in given:
        return _checked(given, "--chat-template")
    what = f"--chat-template {given}"
    path = Path(given).expanduser()
    max_bytes = _MAX_SETTINGS_BYTES if path.suffix == ".json" else MAX_TEMPLATE_BYTES
    try:
        is_text = path.is_file() and not is_gguf(path)
        if is_text and path.stat().st_size > max_bytes:
            raise UserError(f"{what} is too large to be a chat template.")
        if is_text:
            return _checked(source.template_in_json(path) if path.suffix == ".json" else path.read_text("utf-8"), what)
        is_model = path.exists() or given in PRESETS or (hub.parse(given) and path.suffix not in (".jinja", ".json"))
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {what}: {error}.") from None
    if not is_model:
        raise UserError(
            f"{what} is no file, folder or hub model. Give a Jinja file, or the model whose template to use."
        )
    if (path / "chat_template.jinja").is_file() and not (path / "additional_chat_templates").exists():
        return read_chat_template(str(path / "chat_template.jinja"))
    try:
        has_tokenizer = (path / "tokenizer_config.json").is_file()
        folder = path if has_tokenizer else source.resolve(given, weights=False, trust_remote_code=trust_remote_code)
    except UserError as error:
        raise UserError(str(error).replace("--model", "--chat-template")) from None
    return _checked(source.load_tokenizer(folder, trust_remote_code).chat_template, what)


def _checked(template: object, what: str) -> str:
    if isinstance(template, dict) and "default" in template:
        # One source that chooses as transformers does among named templates.
        default = template["default"].removesuffix("\n")
        for_tools = template.get("tool_use", "").removesuffix("\n")
        template = f"{{% if tools %}}{for_tools}{{% else %}}{default}{{% endif %}}" if for_tools else default
    if not isinstance(template, str) or not ("{{" in template or "{%" in template):
        raise UserError(f"{what} holds no chat template. Give a Jinja file, or a model that has a template.")
    if len(template.encode()) > MAX_TEMPLATE_BYTES:
        raise UserError(f"{what} is longer than {MAX_TEMPLATE_BYTES:,} bytes, which is too large for a chat template.")
    return template
