"""Mends the records of an Optuna journal that has lost some lines, and keeps every intact trial.

A journal numbers its studies and trials by counting the records that create them. Merely skipping
a torn line could therefore give one trial's results to another.
"""

import json
from typing import Any

Record = dict[str, Any]

# These are Optuna's stored numbers for its operations, and for the states of a trial.
_CREATE_STUDY, _DELETE_STUDY, _CREATE_TRIAL, _SET_PARAM, _SET_STATE, _REPORT = 0, 1, 4, 5, 6, 7
_RUNNING, _FAILED, _WAITING = 0, 3, 4

RECORD_START = b'{"op_code"'


def _record_in(text: bytes) -> Record | None:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and "op_code" in record else None


def read_records(content: bytes) -> tuple[list[Record], list[int]]:
    """Return the whole records, and the numbers of the lines that hold a torn one."""
    records, torn = [], []
    for number, line in enumerate(content.splitlines(), 1):
        if record := _record_in(line):
            records.append(record)
        elif line.strip():
            # A writer may have appended whole records to a line that had no end.
            lead, *rest = line.split(RECORD_START)
            parts = [_record_in(RECORD_START + part) for part in rest]
            records += filter(None, parts)
            torn += [number] if lead.strip() or None in parts else []
    return records, torn


def _made(operation: int, **fields: Any) -> Record:
    return {"op_code": operation, "worker_id": "repair", **fields}


def with_lost_studies(records: list[Record], name: str, direction: int) -> list[Record]:
    """Return the records with a creation for each study that lacks one. The first gets `name`."""
    mended: list[Record] = []
    names: list[str | None] = []
    for record in records:
        if record.get("study_id") == len(names):
            names.append(f"{name}-{len(names)}" if name in names else name)
            mended.append(_made(_CREATE_STUDY, study_name=names[-1], directions=[direction]))
        if record["op_code"] == _CREATE_STUDY and record["study_name"] not in names:
            names.append(record["study_name"])
        elif record["op_code"] == _DELETE_STUDY:
            names[record["study_id"]] = None
        mended.append(record)
    return mended


def with_lost_trials(records: list[Record], is_one_line_lost: bool) -> list[Record]:
    """Return the records with a creation for each trial that lacks one. Such a trial counts as
    failed, unless its creation is all that was lost."""
    mended, trials, study = [], 0, 0
    for record in records:
        study = record.get("study_id", study)
        if record.get("trial_id", -1) > trials + len(records):
            raise ValueError("No loss of lines explains this trial's number.")
        while record.get("trial_id", -1) >= trials:
            is_whole = is_one_line_lost and record.get("state") == _RUNNING
            error = {"error": "its lines in the journal were damaged"}
            ending = {"state": _WAITING} if is_whole else {"state": _FAILED, "user_attrs": error}
            mended.append(_made(_CREATE_TRIAL, study_id=study, datetime_start=None, **ending))
            trials += 1
        trials += record["op_code"] == _CREATE_TRIAL
        mended.append(record)
    return mended


def without_doubtful_results(records: list[Record]) -> list[Record]:
    """Return the records without the results of trials that lost a parameter, so they run again."""
    created = [record for record in records if record["op_code"] == _CREATE_TRIAL]
    missing = [set(each.get("system_attrs", {}).get("fixed_params", ())) for each in created]
    for record in records:
        if record["op_code"] == _SET_PARAM:
            missing[record["trial_id"]].discard(record["param_name"])

    def is_doubtful(record: Record) -> bool:
        is_result = record["op_code"] in (_SET_STATE, _REPORT) and record.get("state") != _RUNNING
        return is_result and bool(missing[record["trial_id"]])

    return [record for record in records if not is_doubtful(record)]
