"""What a client adds to the conversation: `clientContent` and `realtimeInput`."""

import json
from dataclasses import dataclass

from turnlog.simulation.servers.gemini.line import Line
from turnlog.simulation.servers.gemini.schema import INVALID_ARGUMENT, Refused, blob_text, pcm_rate, result_text
from turnlog.simulation.servers.gemini.sessions import left_unanswered
from turnlog.simulation.servers.gemini.speech import Speech
from turnlog.simulation.servers.gemini.turns import Turns, is_unasked
from turnlog.simulation.servers.truth import Item, Json

VIDEO_SESSION_SECONDS = 120
_VIDEO_LAG_SECONDS = 1.0  # a typed turn this soon after a video frame misses it


@dataclass
class Inputs:
    line: Line
    turns: Turns
    speech: Speech
    taking_history: bool = False
    last_video: tuple[Item, float] | None = None  # and when it came

    def client_content(self, body: Json) -> None:
        line, turns, model = self.line, self.turns, self.line.setup.model
        given, complete = body.get("turns", []), body.get("turnComplete", False)
        items = [item for turn in given for item in self._read_turn(turn) if item.text != "."]  # a dot says nothing
        if sum(len(item.text) for item in items if item.kind != "image") > 4 * model.context_tokens:
            raise Refused(INVALID_ARGUMENT, knowable=False)  # compression cannot make room for one message
        if any(turn.get("role") == "model" for turn in given) or (self.taking_history and given):
            self._check_history()
            self.speech.open_seed = items if model.misses_open_seed else []
        asks = complete and not self.taking_history and bool(given or not model.ignores_bare_request)
        self.taking_history &= not complete

        if asks:
            self._note_typed_turn()
        cuts = model.typed_turn != "queues"
        if cuts and (asks or (line.variant.context_interrupts and turns.turn and turns.turn.visible)):
            turns.unanswered[:0] = turns.cut("blocking" if model.typed_turn == "cancels_calls" else "none")
        turns.unanswered = left_unanswered([*turns.unanswered, *map(line.join, items)])
        line.session.seeded_functions.update(item for item in items if item.kind in ("tool_call", "tool_result"))
        if asks:
            if self.last_video and line.now - self.last_video[1] < _VIDEO_LAG_SECONDS:
                turns.missed, self.last_video = [self.last_video[0]], None
            self.speech.open_seed = []
            turns.end_user_turn(apart=not cuts and line.variant.every_turn_completes)

    def _check_history(self) -> None:
        needs_flag, refuses = self.line.setup.model.history_needs_flag, self.line.variant.refuses_history
        self.line.note("F9", needs_flag or refuses)
        if needs_flag and not self.taking_history:
            raise Refused(f"{INVALID_ARGUMENT} History needs historyConfig.")
        if refuses:
            raise Refused(INVALID_ARGUMENT, knowable=False)

    def _read_turn(self, turn: Json) -> list[Item]:
        role, parts = turn.get("role") or "user", turn.get("parts")
        if role not in ("user", "model") or not parts:
            raise Refused(f"{INVALID_ARGUMENT} A turn needs parts, and the role user or model.")
        return [self._read_part(part, role) for part in parts if not part.get("thought")]

    def _read_part(self, part: Json, role: str) -> Item:
        model, item = self.line.setup.model, self.line.new_item
        takes_functions = model.function_history != "refused" and self.taking_history
        match part:
            case {"text": text}:
                return item("text" if role == "user" else "assistant", text)
            case {"inlineData": {"mimeType": mime_type} as blob} if mime_type.startswith("image/"):
                return item("image", blob_text(blob))
            case {"inlineData": blob} if model.audio_history and pcm_rate(blob) == 16000:
                return item("speech" if role == "user" else "assistant", "")
            case {"functionCall": call} if takes_functions and role == "model":
                return item("tool_call", json.dumps(call.get("args", {})), call.get("id"))
            case {"functionResponse": result} if takes_functions and role == "user":
                return item("tool_result", result_text(result), result.get("id"))
        raise Refused(f"{INVALID_ARGUMENT} Unsupported part in a {role} turn: {', '.join(part) or 'empty'}.")

    def _note_typed_turn(self) -> None:
        line, turn, cuts = self.line, self.turns.turn, self.line.setup.model.typed_turn != "queues"
        if not turn:
            line.note("SIM-13", cuts and line.variant.every_turn_completes and self.turns.can_begin())
            return
        response = turn.response
        output = [frame for frame, _ in response.words[:1]] + [call.completed for call in response.calls[:1]]
        line.note("SIM-2a", line.was_read(response.shown) and not any(map(line.was_read, output)))
        line.note("8763c #3", is_unasked(response))
        line.note("SIM-13", cuts and (turn.awaited or not response.words))

    def realtime_input(self, body: Json) -> None:
        line, speech, automatic = self.line, self.speech, self.line.setup.detects_voice
        if line.variant.refuses_input_during_call and any(b.blocking for b in line.session.open_calls.values()):
            line.note("F16")
            raise Refused("Operation is not implemented, or supported, or enabled.", 1008, knowable=False)
        if automatic and ("activityStart" in body or "activityEnd" in body):
            raise Refused("Explicit activity control is not supported when automatic activity detection is enabled.")
        if not automatic and body.get("audioStreamEnd"):
            raise Refused("audioStreamEnd is not supported when automatic activity detection is disabled.")

        if "activityStart" in body:
            speech.start_activity()
        if "audio" in body:
            speech.hear(body["audio"])
        if "video" in body:
            self._see(body["video"])
        for blob in body.get("mediaChunks", ()):
            (self._see if blob.get("mimeType", "").startswith("image/") else speech.hear)(blob)
        if "text" in body:
            self._note_typed_turn()
            speech.barge_in()
            self.turns.unanswered.append(line.join(line.new_item("text", body["text"])))
            if not speech.activity_open:
                self.turns.end_user_turn()
        if "activityEnd" in body:
            speech.end_activity()
        if body.get("audioStreamEnd") and speech.transcripts.speaking:
            speech.user_stops()

    def _see(self, blob: Json) -> None:
        line = self.line
        if (mime_type := blob.get("mimeType")) not in ("image/jpeg", "image/png"):
            raise Refused(f"{INVALID_ARGUMENT} Unsupported video type '{mime_type}'.")
        self.last_video = line.join(line.new_item("image", blob_text(blob))), line.now
        if not line.setup.compresses:
            line.session.ends_at = min(line.session.ends_at, line.now + VIDEO_SESSION_SECONDS)
