"""Reads a log one line at a time, in constant memory, and picks the rule that explains it."""

import re
from collections import defaultdict
from functools import cache

from enginefleet.diagnosis import outcomes
from enginefleet.diagnosis.evidence import Evidence, excerpt, merged
from enginefleet.diagnosis.failure import Diagnosis
from enginefleet.diagnosis.phrases import LinePattern, PatternMatcher
from enginefleet.diagnosis.reasons import Reason
from enginefleet.diagnosis.rules import RULES
from enginefleet.diagnosis.rules.consequences import CAUSES
from enginefleet.diagnosis.rules.rule import DiagnosisRule
from enginefleet.diagnosis.severity import Severity, is_error, severity_of

_RULE_OF = {rule.pattern: rule for rule in RULES}
_RESOLVED_BY = {
    success: [rule.pattern for rule in RULES if rule.resolved_by is success]
    for success in (rule.resolved_by for rule in RULES)
    if success
}
# The line with which enginefleet's own processes report a failure. If it says `Unknown`, the rules decide.
_OWN_REPORT = re.compile(rf"enginefleet: ({'|'.join(Reason)}): ")


@cache
def _matcher() -> PatternMatcher:
    return PatternMatcher(
        [
            *_RULE_OF,
            *_RESOLVED_BY,
            *(pattern for rule in RULES for pattern in (rule.given, rule.refuted_by) if pattern),
            outcomes.PASSED,
            outcomes.SERVER_STARTED,
            outcomes.FATAL,
            outcomes.BARE_ERROR,
            outcomes.ERROR_WORDS,
            outcomes.HARMLESS,
        ]
    )


class LogAnalyzer:
    """Keeps the evidence for each pattern that the lines so far have matched."""

    def __init__(self) -> None:
        self._find = _matcher().find
        self._line_number = 0
        self._last_line = ""
        self._own_report: Diagnosis | None = None
        self._seen: dict[LinePattern, Evidence] = defaultdict(Evidence)
        self._proven: set[LinePattern] = set()
        self._errors = Evidence()
        self._untagged_errors = Evidence()

    @property
    def is_empty(self) -> bool:
        return not self._line_number

    def read(self, line: str) -> None:
        self._line_number += 1
        self._last_line = line
        if "enginefleet: " in line:
            self._read_own_report(line)
        patterns = self._find(line)
        if patterns:
            self._read_patterns(line, patterns)
        elif not self._errors.is_full and is_error(line):
            self._errors.add(self._line_number, line)

    def conclude(self, *, failed: bool) -> Diagnosis | None:
        """Returns the root cause, or None if nothing failed. `failed` says that the run is known to have failed."""
        if self._own_report:
            return self._own_report
        for refuted in (rule.pattern for rule in RULES if rule.refuted_by in self._seen):
            self._forget(refuted)
        fatal = self._seen.get(outcomes.FATAL)
        if not (failed or fatal or self._proven or self._errors.lines or self._untagged_errors.lines):
            return None
        if rule := self._root_cause():
            patterns = [pattern for pattern in (rule.pattern, rule.given) if pattern in self._seen]
            return Diagnosis(rule.reason, merged(self._seen[pattern] for pattern in patterns))
        evidence = merged([self._errors]) or merged([self._untagged_errors, fatal or Evidence()])
        return Diagnosis(Reason.UNKNOWN, evidence or tuple(filter(None, [excerpt(self._last_line)])))

    def _read_own_report(self, line: str) -> None:
        match = _OWN_REPORT.search(line)
        if match is None or self._own_report:
            return
        if match[1] == Reason.UNKNOWN:
            self._errors.add(self._line_number, line)
            self._seen[outcomes.FATAL].add(self._line_number, line)
        else:
            self._own_report = Diagnosis(Reason(match[1]), (excerpt(line[match.start() :]),))

    def _read_patterns(self, line: str, patterns: dict[LinePattern, str]) -> None:
        severity = severity_of(line)
        for pattern, keyword in patterns.items():
            rule = _RULE_OF.get(pattern)
            if rule and rule.errors_only and severity in (Severity.WARNING, Severity.ROUTINE):
                continue
            self._seen[pattern].add(self._line_number, line, keyword)
            if rule is None:
                self._forget_resolved(pattern)
            elif not (rule.hint or severity is Severity.ROUTINE):
                self._proven.add(pattern)
        # A line that proves a rule is not also kept as an unexplained error, unless other lines can void that rule.
        if outcomes.HARMLESS in patterns or not self._may_stay_unexplained(patterns):
            return
        if severity is Severity.ERROR or (outcomes.BARE_ERROR in patterns and severity is not Severity.ROUTINE):
            self._errors.add(self._line_number, line)
        elif severity is Severity.UNTAGGED and outcomes.ERROR_WORDS in patterns:
            self._untagged_errors.add(self._line_number, line, patterns[outcomes.ERROR_WORDS])

    def _may_stay_unexplained(self, patterns: dict[LinePattern, str]) -> bool:
        proven = (_RULE_OF[pattern] for pattern in patterns if pattern in self._proven)
        return all(rule.given or rule.refuted_by for rule in proven)

    def _forget(self, pattern: LinePattern) -> None:
        self._proven.discard(pattern)
        self._seen.pop(pattern, None)

    def _forget_resolved(self, success: LinePattern) -> None:
        """Forgets the failures that a line of success shows to be over."""
        # After a fatal error, a success belongs to another model or another attempt.
        if outcomes.FATAL in self._seen and success not in outcomes.POD_PROGRESS:
            return
        resolved = list(self._seen) if success is outcomes.PASSED else _RESOLVED_BY.get(success, [])
        for pattern in resolved:
            self._forget(pattern)
        if success in (outcomes.PASSED, outcomes.ENGINE_BUILT, outcomes.SERVER_STARTED):
            self._errors, self._untagged_errors = Evidence(), Evidence()

    def _root_cause(self) -> DiagnosisRule | None:
        holding = [rule for rule in RULES if self._holds(rule)]
        best = holding.pop(0) if holding else None
        while best and (cause := next((rule for rule in holding if self._led_to(rule, best)), None)):
            holding.remove(best := cause)
        return best

    def _led_to(self, cause: DiagnosisRule, symptom: DiagnosisRule) -> bool:
        if cause.pattern not in self._proven or cause.reason not in CAUSES.get(symptom.reason, ()):
            return False
        is_first = symptom.hint or self._first_line(cause) < self._first_line(symptom)
        return is_first and cause.reason is not symptom.reason

    def _holds(self, rule: DiagnosisRule) -> bool:
        if rule.pattern not in self._seen:
            return False
        # With no error to contradict it, a hint is the best explanation of a failure.
        unexplained = not (self._proven or self._errors.lines or outcomes.FATAL in self._seen)
        if not rule.hint and rule.pattern not in self._proven:
            return unexplained
        return rule.given is None or rule.given in self._seen or (rule.hint and unexplained)

    def _first_line(self, rule: DiagnosisRule) -> int:
        return min(self._seen[rule.pattern].lines)
