"""The log's vocabulary. An event is a fact in the past tense.

A *cause* is the id of something that can be answered: an input, a spoken turn, a tool call, or a response that
began unasked. Statuses and reasons are strings, not enums, because later releases may add more.
"""

from typing import Any

from msgspec import Struct

from turnlog.core.log.values import Content, ImageRef, Json, Problem, RateLimit, Setup, Usage

Causes = tuple[str, ...]


class Event(Struct, frozen=True, omit_defaults=True, tag_field="type"):
    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class UnknownEvent(Event, frozen=True, tag="unknown"):
    """Written by a later release."""

    name: str


# The session and its connections


class SessionConfigured(Event, frozen=True, tag="session.configured"):
    """The session began, was updated or resumed, or moved to another model."""

    setup: Setup
    history_records: int = 0  # how many follow for `history=`; a log that lacks some cannot be resumed


class SessionEnded(Event, frozen=True, tag="session.ended"):
    reason: str  # closed, hangup or error
    error: Problem | None = None


class ConnectionOpened(Event, frozen=True, tag="connection.opened"):
    """The provider accepted the configuration."""

    resumed: bool = False  # it still has the conversation, so no seed was sent


class ConnectionDropped(Event, frozen=True, tag="connection.dropped"):
    reason: str  # closed, read_failed, dial_failed, provider_error, rollover, suspended or crash
    error: Problem | None = None
    close_code: int | None = None

    @property
    def ends_process(self) -> bool:
        """Then what was playing has stopped too."""
        return self.reason in ("suspended", "crash")


class ResumptionPointSaved(Event, frozen=True, tag="connection.resumption_point"):
    """The provider issued a handle. It is a credential, so it stays out of the log."""


class SeedTrimmed(Event, frozen=True, tag="connection.seed_trimmed"):
    """These entries, or parts of them, were not given to the model: in a seed, or past a size cap in mid-call."""

    ids: tuple[str, ...]
    reason: str


class ProfileAdjusted(Event, frozen=True, tag="connection.profile_adjusted"):
    """The model behaved otherwise than its profile says. Later connections to it take these values."""

    changes: Json


class FramesRead(Event, frozen=True, tag="connection.frames_read"):
    """An attached call sends its latest frames again to whoever attaches. These must not count twice."""

    ids: tuple[str, ...]


class RateLimitsReported(Event, frozen=True, tag="provider.rate_limits"):
    limits: tuple[RateLimit, ...]


class ProviderComplained(Event, frozen=True, tag="provider.error"):
    error: Problem


class FrameSkipped(Event, frozen=True, tag="provider.frame_skipped"):
    error: Problem


# What the app sent


class InputQueued(Event, frozen=True, tag="input.queued"):
    id: str
    content: Content
    respond: bool = False


class InputSent(Event, frozen=True, tag="input.sent"):
    id: str  # a tool's result goes by its call id


class InputJoined(Event, frozen=True, tag="input.joined"):
    """The provider has it. Where a protocol acknowledges nothing, this follows the send at once."""

    id: str
    confirmed: bool = True
    turn_id: str | None = None  # for a commit, the spoken turn that it made


class InputRejected(Event, frozen=True, tag="input.rejected"):
    id: str
    error: Problem
    inferred: bool = False  # from silence, so the provider may have taken it after all


class InputDiscarded(Event, frozen=True, tag="input.discarded"):
    id: str
    reason: str


class AudioDiscarded(Event, frozen=True, tag="input.audio_discarded"):
    ms: int
    reason: str


class ImageStored(Event, frozen=True, tag="image.stored"):
    image: ImageRef
    data: bytes


class ReplyRequested(Event, frozen=True, tag="reply.requested"):
    """The provider is now expected to answer these."""

    causes: Causes


class ReplyWanted(Event, frozen=True, tag="reply.wanted"):
    """A broken tool call failed a reply. The model gets one more turn, so that the caller is not left in silence."""

    cause: str  # the call, or its response if the call gets no result


class RequestLapsed(Event, frozen=True, tag="reply.request_lapsed"):
    """The provider will not answer these unless it is asked again."""

    causes: Causes
    reason: str


class ReplyGivenUp(Event, frozen=True, tag="reply.given_up"):
    """No further response will come for these."""

    causes: Causes
    status: str
    error: Problem | None = None
    inferred: bool = False
    response_id: str | None = None  # one that has ended, and is taken to have been their answer


# How the app steered the call


class MicrophoneMuted(Event, frozen=True, tag="control.muted"):
    on: bool


class HangUpRequested(Event, frozen=True, tag="control.hang_up"):
    """The session is to end once what is being said or owed has been heard."""


class AsideAsked(Event, frozen=True, tag="aside.asked"):
    id: str
    instructions: str


class AsideEnded(Event, frozen=True, tag="aside.ended"):
    id: str
    status: str  # that of its reply
    text: str = ""
    error: Problem | None = None


class Compacted(Event, frozen=True, tag="context.compacted"):
    """Later seeds have the summary in place of the first entries of history."""

    id: str
    summary: str
    covers: int  # how many


# The user's speech


class SpeechStarted(Event, frozen=True, tag="speech.started"):
    turn_id: str
    expects_reply: bool = False


class SpeechStopped(Event, frozen=True, tag="speech.stopped"):
    turn_id: str


class SpeechJoined(Event, frozen=True, tag="speech.joined"):
    turn_id: str
    confirmed: bool = True


class SpeechAbandoned(Event, frozen=True, tag="speech.abandoned"):
    """It never became a turn of its own."""

    turn_id: str
    continued_as: str | None = None


class SpeechResent(Event, frozen=True, tag="speech.resent"):
    """The next connection is to get this much of the microphone again. The turns go on as the one that it hears."""

    ms: int
    turn_ids: tuple[str, ...] = ()
    commit_ids: tuple[str, ...] = ()


class TranscriptExtended(Event, frozen=True, tag="transcript.extended"):
    turn_id: str
    text: str


class TranscriptRevised(Event, frozen=True, tag="transcript.revised"):
    turn_id: str
    text: str


class TranscriptEnded(Event, frozen=True, tag="transcript.ended"):
    turn_id: str
    status: str  # final, failed, given_up or off
    text: str | None = None  # replaces the partial text
    error: Problem | None = None


# Responses


class ResponseStarted(Event, frozen=True, tag="response.started"):
    response_id: str
    answers: Causes = ()  # what it seems to answer; its end has the last word
    backend: bool = False  # work behind the voice, of which the user hears nothing
    guessed: Causes = ()  # the wire does not say whether it answers these, so their replies are inferred
    given: bool = False  # the app gave the words and the audio, and no model made them


class TextGenerated(Event, frozen=True, tag="response.text", gc=False):
    response_id: str
    text: str
    part: int = 0
    channel: str = "text"  # or reasoning, or backend


class TextRevised(Event, frozen=True, tag="response.text_revised"):
    """The provider's final text of a part differs from its pieces, or its last words never got their audio."""

    response_id: str
    text: str
    part: int = 0


class AudioBegan(Event, frozen=True, tag="response.audio_began"):
    response_id: str
    held: bool = False  # by `hold_audio`: none of it is played before the response is released


class AudioResumed(Event, frozen=True, tag="response.audio_resumed"):
    """The listener ran out of the response's audio, or was given another's, and now there is more."""

    response_id: str
    after_ms: int  # how much of its audio came before the break


class ResponseEnded(Event, frozen=True, tag="response.ended"):
    response_id: str
    status: str  # completed, interrupted, incomplete, failed or lost
    answers: Causes = ()
    final: bool = True  # false if another response is to follow for the same causes
    inferred: bool = False
    error: Problem | None = None
    audio_ms: int = 0
    given: bool = False


class PlaybackFinished(Event, frozen=True, tag="playback.finished"):
    """It was heard in full. Only for a response that the app gave, or that may not be interrupted."""

    response_id: str


class PlaybackCut(Event, frozen=True, tag="playback.cut"):
    response_id: str
    heard_ms: int
    audio_ms: int  # how much had been received; 0 if the audio does not pass through us
    heard_chars: int | None = None  # where words are ahead of audio; and for text, where `heard_ms` is a guess


class UsageReported(Event, frozen=True, tag="usage.reported"):
    usage: Usage
    response_id: str | None = None
    model: str | None = None  # if it is not the session's
    aside: bool = False  # it is another connection's, and `response_id` names the aside


# Tools


class ArgumentsStreamed(Event, frozen=True, tag="call.arguments"):
    response_id: str
    text: str
    position: int  # among its response's calls; known even before the provider gives an id
    call_id: str | None = None
    name: str | None = None


class CallAssembled(Event, frozen=True, tag="call.assembled"):
    response_id: str
    call_id: str
    name: str
    arguments: Json
    hosted: bool = False  # the provider runs it
    redacted: bool = False  # only as stored: these are not the arguments that the model gave


class CallRejected(Event, frozen=True, tag="call.rejected"):
    """It will never run."""

    response_id: str
    error: Problem
    call_id: str | None = None
    name: str | None = None
    arguments: Json | None = None  # if they were whole


class CallRepeated(Event, frozen=True, tag="call.repeated"):
    """A later response used a call id again. It gets the first run's result."""

    response_id: str
    call_id: str


class CallVoided(Event, frozen=True, tag="call.voided"):
    """The provider wants no result."""

    call_id: str
    status: str  # interrupted, which also stops a running tool, failed or blocked
    error: Problem | None = None


class ApprovalRequested(Event, frozen=True, tag="call.approval_requested"):
    call_id: str
    name: str
    arguments: Json


class ApprovalDecided(Event, frozen=True, tag="call.approval_decided"):
    call_id: str
    approved: bool
    reason: str | None = None


class ToolStarted(Event, frozen=True, tag="tool.started"):
    call_id: str


class ToolFinished(Event, frozen=True, tag="tool.finished"):
    """The call has its one result, which is thereby queued."""

    call_id: str
    name: str
    status: str  # ok, error, timed_out, cancelled, rejected, blocked, not_run or unknown
    output: Any


# Guardrails


class HeldForCheck(Event, frozen=True, tag="guardrail.held"):
    """An input, a tool's result or a response, logged next, may not take effect before it is released."""

    subject_id: str


class VerdictGiven(Event, frozen=True, tag="guardrail.verdict"):
    subject_id: str
    guardrail: str
    flagged: bool
    reason: str | None = None
    score: float | None = None
    error: Problem | None = None  # the check itself failed


class Released(Event, frozen=True, tag="guardrail.released"):
    subject_id: str


class Blocked(Event, frozen=True, tag="guardrail.blocked"):
    subject_id: str
    error: Problem


# With `record=`


class AudioRecorded(Event, frozen=True, tag="recorded.audio"):
    data: bytes
    response_id: str | None = None  # none for the microphone


class FrameRecorded(Event, frozen=True, tag="recorded.frame"):
    direction: str  # send or recv
    frame: str
