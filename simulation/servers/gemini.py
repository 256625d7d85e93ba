"""A simulated Gemini Live provider, on the Gemini API and on Vertex AI.

The model named in `setup` selects the behaviour (`gemini_models`). The class is built up in layers: the connection,
the model's turns, then tools and speech. This last one reads the client's frames.
"""

import json

from turnlog.simulation.servers import gemini_frames as frames
from turnlog.simulation.servers.gemini_schema import INVALID_ARGUMENT, Refused, pcm_rate, read_frame, unknown_field
from turnlog.simulation.servers.gemini_setup import AFFECTIVE_DIALOG
from turnlog.simulation.servers.gemini_speech import GeminiSpeech
from turnlog.simulation.servers.gemini_tools import GeminiTools, blob_text, result_text
from turnlog.simulation.servers.gemini_turns import is_unasked
from turnlog.simulation.servers.truth import Item, Json

VIDEO_SESSION_SECONDS = 120
_VIDEO_LAG_SECONDS = 1.0  # a typed turn this soon after a video frame misses it


class GeminiServer(GeminiTools, GeminiSpeech):
    def receive(self, frame: Json) -> None:
        try:
            kind, body = read_frame(frame)
            if (kind == "setup") == self.ready:
                raise Refused(f"{INVALID_ARGUMENT} The first message, and no other, must be setup.")
            if kind == "setup":
                self._set_up(body)
                return
            self._received += 1
            if self.setup.affective_dialog and self.setup.model.affective_dialog == "refused_late":
                raise Refused(AFFECTIVE_DIALOG)
            handlers = {
                "clientContent": self._client_content,
                "realtimeInput": self._realtime_input,
                "toolResponse": self._tool_response,
                "contextUpdate": self._context_update,
            }
            handlers[kind](body)
        except Refused as refusal:
            self._refusal(refusal.reason, knowable=refusal.knowable)
            self._close(refusal.code, refusal.reason)

    def proceed(self) -> bool:
        floor = self._floor
        if floor.transcribing and self.setup.model.modern:
            self.transcribe_rest()  # as recorded: whole, and just before the activity ends
        elif floor.speaking:
            self.user_stops()
        elif floor.transcribing:
            self.transcribe()
        elif self._can_begin():
            self.begin()
        elif self._is_blank():
            self._say(None, 200, last=frames.brackets_transcript(self.setup))
        elif self._can_finish():
            self.finish()
        elif self._in_phase("playing"):
            self.complete_turn()
        else:
            return False
        return True

    def _context_update(self, body: Json) -> None:
        if not self.setup.model.context_update:
            raise unknown_field("contextUpdate", "message")
        self.setup.update(body.get("systemInstruction"), body["tools"].get("tools", []) if "tools" in body else None)

    def _client_content(self, body: Json) -> None:
        floor = self._floor
        turns, complete = body.get("turns", []), body.get("turnComplete", False)
        items = [item for turn in turns for item in self._read_turn(turn)]
        if any(turn.get("role") == "model" for turn in turns) or (floor.taking_history and turns):
            self._check_history()
        asks = complete and not floor.taking_history
        floor.taking_history &= not complete

        if asks:
            self._note_typed_turn()
        cuts = self.setup.model.typed_turn != "queues"
        if cuts and (asks or (self.context_interrupts and floor.turn and floor.turn.visible)):
            floor.unanswered[:0] = self._cut("blocking" if self.setup.model.typed_turn == "cancels_calls" else "none")
        for item in items:
            self._join(item)
            if item.kind in ("tool_call", "tool_result"):
                self._session.seeded_functions.add(item)
            if item.kind in ("assistant", "tool_call"):
                floor.unanswered.clear()
            elif item.kind != "image":
                floor.unanswered.append(item)
        if asks:
            if floor.last_video and self.now - floor.last_video[1] < _VIDEO_LAG_SECONDS:
                floor.missed_video, floor.last_video = floor.last_video[0], None
            self._end_user_turn(apart=not cuts and self.every_turn_completes)

    def _check_history(self) -> None:
        needs_flag = self.setup.model.history_needs_flag
        self._note("F9", needs_flag or self.refuses_history)
        if needs_flag and not self._floor.taking_history:
            raise Refused(f"{INVALID_ARGUMENT} History needs historyConfig.")
        if self.refuses_history:
            raise Refused(INVALID_ARGUMENT, knowable=False)

    def _read_turn(self, turn: Json) -> list[Item]:
        role, parts = turn.get("role") or "user", turn.get("parts")
        if role not in ("user", "model") or not parts:
            raise Refused(f"{INVALID_ARGUMENT} A turn needs parts, and the role user or model.")
        return [self._read_part(part, role) for part in parts if not part.get("thought")]

    def _read_part(self, part: Json, role: str) -> Item:
        model = self.setup.model
        takes_functions = model.function_history != "refused" and self._floor.taking_history
        match part:
            case {"text": text}:
                return self._item("text" if role == "user" else "assistant", text)
            case {"inlineData": {"mimeType": mime_type} as blob} if mime_type.startswith("image/"):
                return self._item("image", blob_text(blob))
            case {"inlineData": blob} if model.audio_history and pcm_rate(blob) == 16000:
                return self._item("speech" if role == "user" else "assistant", "")
            case {"functionCall": call} if takes_functions and role == "model":
                return self._item("tool_call", json.dumps(call.get("args", {})), call.get("id"))
            case {"functionResponse": result} if takes_functions and role == "user":
                return self._item("tool_result", result_text(result), result.get("id"))
        raise Refused(f"{INVALID_ARGUMENT} Unsupported part in a {role} turn: {', '.join(part) or 'empty'}.")

    def _note_typed_turn(self) -> None:
        turn, cuts = self._floor.turn, self.setup.model.typed_turn != "queues"
        if not turn:
            self._note("SIM-13", cuts and self.every_turn_completes and self._can_begin())
            return
        response = turn.response
        output = [frame for frame, _ in response.words[:1]] + [call.completed for call in response.calls[:1]]
        self._note("SIM-2a", self._was_read(response.shown) and not any(map(self._was_read, output)))
        self._note("8763c #3", is_unasked(response))
        self._note("SIM-13", cuts and (turn.awaited or not response.words))

    def _realtime_input(self, body: Json) -> None:
        floor, automatic = self._floor, self.setup.detects_voice
        if self.refuses_input_during_call and any(batch.blocking for batch in self._session.open_calls.values()):
            self._note("F16")
            raise Refused("Operation is not implemented, or supported, or enabled.", 1008, knowable=False)
        if automatic and ("activityStart" in body or "activityEnd" in body):
            raise Refused("Explicit activity control is not supported when automatic activity detection is enabled.")
        if not automatic and body.get("audioStreamEnd"):
            raise Refused("audioStreamEnd is not supported when automatic activity detection is disabled.")

        if "activityStart" in body:
            self._start_activity()
        if "audio" in body:
            self._hear(body["audio"])
        if "video" in body:
            self._see(body["video"])
        for blob in body.get("mediaChunks", ()):
            (self._see if blob.get("mimeType", "").startswith("image/") else self._hear)(blob)
        if "text" in body:
            self._note_typed_turn()
            self._barge_in()
            floor.unanswered.append(self._join(self._item("text", body["text"])))
            if not floor.activity_open:
                self._end_user_turn()
        if "activityEnd" in body:
            self._end_activity()
        if body.get("audioStreamEnd") and floor.speaking:
            self.user_stops()

    def _see(self, blob: Json) -> None:
        if (mime_type := blob.get("mimeType")) not in ("image/jpeg", "image/png"):
            raise Refused(f"{INVALID_ARGUMENT} Unsupported video type '{mime_type}'.")
        self._floor.last_video = self._join(self._item("image", blob_text(blob))), self.now
        if not self.setup.compresses:
            self._session.ends_at = min(self._session.ends_at, self.now + VIDEO_SESSION_SECONDS)
