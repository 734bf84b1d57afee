from scl_hf.report.side_by_side import side_by_side
from tests.lm.evaluation import exams


def test_regressions_come_first_and_every_question_is_counted():
    results = [("base", exams.result("base", [0, 1, 1, 0, 0])), ("mine", exams.result("mine", [1, 1, 0, 0, 1]))]
    groups = [(g.title, g.total, [q.answers["mine"].index for q in g.questions]) for g in side_by_side(results)]
    assert groups == [("Regressions", 1, [2]), ("Improvements", 2, [0, 4]), ("Unchanged", 2, [3, 1])]
