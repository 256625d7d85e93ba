"""The events of one backend response, which GPT-Live forwards inside `response.event`."""

from collections.abc import Callable

from turnlog.simulation.servers.truth import Frame, Json

_NO_TOKENS = {"image_tokens": 0, "text_tokens": 0}
_CONSTANT_FIELDS: Json = {
    "object": "response",
    "background": False,
    "frequency_penalty": 0.0,
    "instructions": None,
    "max_tool_calls": None,
    "metadata": {},
    "moderation": None,
    "output": [],  # even in the terminal event
    "presence_penalty": 0.0,
    "prompt_cache_retention": "24h",
    "reasoning": {"context": "all_turns", "effort": "medium", "mode": "standard", "summary": None},
    "safety_identifier": None,
    "store": True,
    "temperature": 1.0,
    "text": {"format": {"type": "text"}, "verbosity": "medium"},
    "tool_choice": "auto",
    "tool_usage": {
        "image_gen": {
            "input_tokens": 0,
            "input_tokens_details": _NO_TOKENS,
            "output_tokens": 0,
            "output_tokens_details": _NO_TOKENS,
            "total_tokens": 0,
        },
        "web_search": {"num_requests": 0},
    },
    "tools": [],
    "top_logprobs": 0,
    "top_p": 0.98,
    "truncation": "disabled",
}


class Stream:
    def __init__(self, send: Callable[[Json], Frame], id: str, previous: str | None, settings: Json, now: float):
        self._send = send
        self._sequence = 0
        self._outputs = 0
        self._call: Json = {}
        self._unsent_arguments = ""
        self._response: Json = {
            "id": id,
            **_CONSTANT_FIELDS,
            "created_at": int(now),
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "max_output_tokens": settings.get("max_output_tokens"),
            "model": settings["model"],
            "parallel_tool_calls": settings.get("parallel_tool_calls", True),
            "previous_response_id": previous,
            "service_tier": "auto",
            "usage": None,
        }

    def open(self) -> Frame:
        created = self._event("response.created", response=self._response)
        self._event("response.in_progress", response=self._response)
        return created

    def start_call(self, item_id: str, call_id: str, name: str, arguments: str) -> None:
        """Stream a call as far as the middle of its arguments."""
        self._call = {"id": item_id, "type": "function_call", "arguments": arguments, "call_id": call_id, "name": name}
        half = len(arguments) // 2
        self._unsent_arguments = arguments[half:]
        self._output("response.output_item.added", item={**self._call, "status": "in_progress", "arguments": ""})
        self._output("response.function_call_arguments.delta", item_id=item_id, delta=arguments[:half])

    def end_call(self, *, named: bool) -> Frame:
        item_id = self._call["id"]
        self._output("response.function_call_arguments.delta", item_id=item_id, delta=self._unsent_arguments)
        whole = {field: self._call[field] for field in (["arguments", "name"] if named else ["arguments"])}
        self._output("response.function_call_arguments.done", item_id=item_id, **whole)
        return self._end_output(self._call)

    def write(self, item_id: str, text: str) -> None:
        item = {"id": item_id, "type": "message", "phase": "final_answer", "role": "assistant"}
        part = {"type": "output_text", "annotations": [], "logprobs": [], "text": text}
        place = {"item_id": item_id, "content_index": 0}
        self._output("response.output_item.added", item={**item, "status": "in_progress", "content": []})
        self._output("response.content_part.added", **place, part={**part, "text": ""})
        self._output("response.output_text.delta", **place, delta=text, logprobs=[])
        self._output("response.output_text.done", **place, text=text, logprobs=[])
        self._output("response.content_part.done", **place, part=part)
        self._end_output({**item, "content": [part]})

    def error(self, error: Json) -> None:
        self._event("error", **error, param=None)

    def end(self, status: str, **fields: object) -> Frame:
        response = {**self._response, "status": status, "service_tier": "default", **fields}
        return self._event(f"response.{status}", response=response)

    def _end_output(self, item: Json) -> Frame:
        done = self._output("response.output_item.done", item={**item, "status": "completed"})
        self._outputs += 1
        return done

    def _output(self, kind: str, **fields: object) -> Frame:
        return self._event(kind, output_index=self._outputs, **fields)

    def _event(self, kind: str, **fields: object) -> Frame:
        self._sequence += 1
        return self._send({"type": kind, **fields, "sequence_number": self._sequence - 1})


def usage(input_tokens: int, output_tokens: int) -> Json:
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cache_write_tokens": input_tokens // 8, "cached_tokens": input_tokens // 4},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": output_tokens // 4},
        "total_tokens": input_tokens + output_tokens,
    }
