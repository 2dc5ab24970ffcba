"""Shows the doctests in docstrings as code in the API reference. Markdown would take `>>>` for a quotation."""

import re
from typing import Any

import griffe


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", "```pycon\n\\g<0>\n```", obj.docstring.value)
