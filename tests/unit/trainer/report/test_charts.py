from winsum.trainer.report.charts import build_learning_curves


def test_each_stage_has_separate_loss_chart():
    rows = [{"step": step, "train/loss": 1.0 - step, "train/stage": step // 2} for step in range(4)]
    curves = build_learning_curves([*rows, {"step": 5, "validation/loss": 2.0}])
    assert [[len(line.points) for line in chart.lines] for chart in curves] == [[2], [2, 1]]
