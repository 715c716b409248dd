"""Tests `prepare`, `train` and `tune` with scikit-learn, XGBoost and LightGBM."""

import gzip
import os
import pickle

import joblib
import lightgbm
import pytest
import xgboost
from sklearn import base, datasets, ensemble, linear_model, metrics, svm, tree
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import autotrainer
from support import python


def pairs(load):
    x, y = load(return_X_y=True, as_frame=True)
    x, x_val, y, y_val = train_test_split(
        (x - x.mean()) / x.std(), y, train_size=120, random_state=0
    )
    return (x, y), (x_val, y_val)


WINE, DIABETES = pairs(datasets.load_wine), pairs(datasets.load_diabetes)


@pytest.fixture
def one_granted_core(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")


@pytest.mark.usefixtures("one_granted_core")
def test_prepare_sets_every_n_jobs_to_the_granted_cores(capsys):
    voters = [("a", xgboost.XGBClassifier(n_jobs=64)), ("b", lightgbm.LGBMClassifier())]
    estimator = make_pipeline(StandardScaler(), ensemble.VotingClassifier(voters))
    assert autotrainer.prepare(estimator, compile=True) is estimator
    assert [v for name, v in estimator.get_params().items() if name.endswith("n_jobs")] == [1] * 3
    assert "ignored: compile" in capsys.readouterr().err
    given = {"eta": 0.1, "n_jobs": -1}
    assert autotrainer.boost_params(given) == {"eta": 0.1, "nthread": 1}
    assert (autotrainer.boost_params(lib="LightGBM"), len(given)) == ({"num_threads": 1}, 2)
    with pytest.raises(ValueError, match="xgboost, lightgbm"):
        autotrainer.boost_params(lib="catboost")


def test_estimators_load_no_torch():
    code = "import sys, autotrainer as a, sklearn.svm as s; data = [[0], [1]], [0, 1];"
    code += "a.train(a.prepare(s.SVC()), *data); a.tune(s.SVC(), data, data, trials=2);"
    assert python("-c", code + "print('torch' in sys.modules)").stdout.endswith("False\n")


def test_train_gives_the_cores_to_the_outermost_alone(tmp_path):
    search = GridSearchCV(ensemble.RandomForestClassifier(5, n_jobs=-1), {"max_depth": [2]}, cv=2)
    with joblib.parallel_config("threading"):
        assert autotrainer.train(search, *WINE[0], save_path=tmp_path / "model") is search
    assert search.estimator.n_jobs == 1 <= search.n_jobs <= len(os.sched_getaffinity(0))
    assert joblib.load(tmp_path / "model").score(*WINE[1]) > 0.8


def test_train_takes_a_dict_with_either_boosters_data(tmp_path):
    (x, y), (x_val, y_val) = DIABETES
    booster = autotrainer.train(
        {"max_depth": 2}, xgboost.DMatrix(x, y), epochs=20, save_path=tmp_path / "m.json"
    )
    saved = xgboost.Booster(model_file=tmp_path / "m.json")
    assert booster.num_boosted_rounds() == 20
    assert metrics.r2_score(y_val, saved.predict(xgboost.DMatrix(x_val))) > 0.2
    booster = autotrainer.train({"verbose": -1}, lightgbm.Dataset(x, y), epochs=20, lr=0.2)
    assert metrics.r2_score(y_val, booster.predict(x_val)) > 0.2


@pytest.mark.parametrize(
    "estimator",
    [
        xgboost.XGBClassifier(),
        xgboost.XGBRegressor(),
        lightgbm.LGBMRegressor(verbose=-1),
        ensemble.RandomForestClassifier(),
        ensemble.ExtraTreesRegressor(),
        ensemble.GradientBoostingRegressor(),
        ensemble.HistGradientBoostingRegressor(),
        tree.DecisionTreeRegressor(),
        linear_model.LogisticRegression(),
        linear_model.LinearRegression(),
        linear_model.Ridge(),
        linear_model.Lasso(),
        linear_model.ElasticNet(),
        linear_model.SGDClassifier(),
        svm.LinearSVC(),
        svm.NuSVR(),
        make_pipeline(StandardScaler(), svm.SVR()),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_tune_is_no_worse_than_the_estimators_own_defaults(estimator):
    train, val = WINE if base.is_classifier(estimator) else DIABETES
    own = base.clone(estimator)
    own.set_params(**{name: 0 for name in own.get_params() if name == "random_state"})
    best, params, study = autotrainer.tune(estimator, train, val, trials=4, n_jobs=1)
    assert best.score(*val) == pytest.approx(study.best_value)
    assert study.best_value >= own.fit(*train).score(*val) - 1e-6
    assert {trial.state.name for trial in study.trials} == {"COMPLETE"}
    assert params.items() <= best.get_params().items()
    assert not hasattr(estimator, "n_features_in_")


def test_lightgbms_searched_subsample_has_an_effect():
    space = {"subsample": ("categorical", [0.6, 1.0])}
    _, params, study = autotrainer.tune(lightgbm.LGBMRegressor(verbose=-1), *DIABETES, space=space)
    assert len({trial.value for trial in study.trials}) == 2
    assert params["subsample_freq"] == 1


@pytest.mark.parametrize(
    ("options", "expected", "direction"),
    [
        (
            {"scoring": "balanced_accuracy"},
            lambda m, x, y: metrics.balanced_accuracy_score(y, m.predict(x)),
            "MAXIMIZE",
        ),
        ({"scoring": lambda m, x, y: -m.C}, lambda m, x, y: -m.C, "MAXIMIZE"),
        ({"metric": "loss"}, lambda m, x, y: metrics.log_loss(y, m.predict_proba(x)), "MINIMIZE"),
        (
            {"metric": "auc"},
            lambda m, x, y: metrics.roc_auc_score(y, m.predict_proba(x), multi_class="ovr"),
            "MAXIMIZE",
        ),
    ],
)
def test_scoring_and_metric_judge_the_search(options, expected, direction):
    best, _, study = autotrainer.tune(linear_model.LogisticRegression(), *WINE, trials=3, **options)
    assert (study.best_value, study.direction.name) == (
        pytest.approx(expected(best, *WINE[1])),
        direction,
    )


def test_a_search_of_an_estimator_resumes_and_refuses_other_data(tmp_path):
    options = {
        "storage": tmp_path / "study",
        "resume": True,
        "space": {"max_depth": ("categorical", [None, 1, 2])},
    }
    autotrainer.tune(tree.DecisionTreeRegressor(), *DIABETES, trials=2, **options)
    assert len(autotrainer.tune(tree.DecisionTreeRegressor(), *DIABETES, **options)[2].trials) == 3
    with pytest.raises(ValueError, match="another training data set"):
        autotrainer.tune(tree.DecisionTreeRegressor(), WINE[0], DIABETES[1], **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: autotrainer.tune(StandardScaler(), *WINE), "no default space for StandardScaler"),
        (lambda: autotrainer.tune(svm.SVC(), WINE[0][0], WINE[1]), r"a pair \(X, y\)"),
        (lambda: autotrainer.tune(svm.SVC(), *WINE, space={"cost": ("int", 1, 2)}), "gamma"),
        (lambda: autotrainer.tune(svm.SVC(), *WINE, scoring="f1", metric="f1"), "one of them"),
        (lambda: autotrainer.train({}, WINE[0][0]), "xgboost.DMatrix"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    "name",
    ["Huber", "Poisson", "Gamma", "Tweedie", "Quantile", "BayesianRidge", "ARD", "Perceptron"],
)
def test_the_rarer_linear_models_have_spaces_too(name):
    kind = next(getattr(linear_model, n) for n in linear_model.__all__ if n.startswith(name))
    data = WINE if name == "Perceptron" else DIABETES
    study = autotrainer.tune(kind(), *data, trials=3)[2]
    assert [bool(t.params) for t in study.trials if t.value is not None] == [False, True, True]


@pytest.mark.parametrize(
    ("kind", "name"),
    [(lightgbm.LGBMClassifier, "max_bin"), (xgboost.XGBClassifier, "max_cached_hist_node")],
)
def test_a_booster_refuses_a_key_until_its_constructor_is_given_it(kind, name):
    space = {name: ("int", 8, 16)}
    with pytest.raises(ValueError, match=f"Unknown parameter .*'{name}'.*max_depth.*constructor"):
        autotrainer.tune(kind(), *WINE, trials=1, space=space)
    best, params, _ = autotrainer.tune(kind(**{name: 255}), *WINE, trials=1, space=space)
    assert best.get_params()[name] == params[name] <= 16


def as_xgboost(path):
    (loaded := xgboost.XGBClassifier()).load_model(path)
    return loaded.predict_proba


@pytest.mark.parametrize("searches", [False, True])
@pytest.mark.parametrize(
    ("kind", "name", "load"),
    [
        (xgboost.XGBClassifier, "m.json", as_xgboost),
        (xgboost.XGBClassifier, "m.ubj", as_xgboost),
        (xgboost.XGBClassifier, "m.joblib", lambda path: joblib.load(path).predict_proba),
        (lightgbm.LGBMClassifier, "m.txt", lambda path: lightgbm.Booster(model_file=path).predict),
        (
            ensemble.ExtraTreesClassifier,
            "m.pkl",
            lambda path: pickle.loads(path.read_bytes()).predict_proba,
        ),
        (
            ensemble.ExtraTreesClassifier,
            "m.joblib.gz",
            lambda path: gzip.decompress(path.read_bytes()) and joblib.load(path).predict_proba,
        ),
    ],
)
def test_an_estimator_is_saved_in_the_format_of_the_suffix(tmp_path, kind, name, load, searches):
    estimator, path = kind(n_estimators=3), tmp_path / name
    if searches:
        estimator = autotrainer.tune(estimator, *WINE, trials=1, save_path=path)[0]
    else:
        autotrainer.train(estimator, *WINE[0], save_path=path)
    assert load(path)(WINE[1][0]) == pytest.approx(estimator.predict_proba(WINE[1][0]))


def test_a_format_that_an_estimator_lacks_gets_joblibs_and_a_warning(tmp_path, capsys):
    boosters = lightgbm.LGBMClassifier(n_estimators=2), xgboost.XGBClassifier(n_estimators=2)
    for estimator in (svm.SVC(), boosters[0], make_pipeline(boosters[1])):
        autotrainer.train(estimator, *WINE[0], save_path=tmp_path / "m.json")
        assert "m.json is in joblib's format" in capsys.readouterr().err
        assert joblib.load(tmp_path / "m.json").score(*WINE[1]) == estimator.score(*WINE[1])
    autotrainer.train({}, xgboost.DMatrix(*WINE[0]), save_path=tmp_path / "m.pkl")
    assert pickle.loads((tmp_path / "m.pkl").read_bytes()).num_boosted_rounds() == 10


def test_a_search_resumes_only_with_the_same_fixed_parameters_and_ranges(tmp_path, monkeypatch):
    def tune(name, high=5, **fixed):
        options = {"space": {"max_depth": ("int", 1, high)}, "trials": 1, "resume": True}
        forest = ensemble.RandomForestClassifier(**{"n_estimators": 2, **fixed})
        return autotrainer.tune(forest, *WINE, storage=tmp_path / name, **options)[1]

    assert tune("new") == tune("new", n_jobs=2, max_depth=9)
    with pytest.raises(
        ValueError, match="value of n_estimators: it has '2' where this run has '3'"
    ):
        tune("new", n_estimators=3)
    with pytest.raises(ValueError, match="range of max_depth: it has '1 to 5'"):
        tune("new", high=9)
    with monkeypatch.context() as patch:  # Release 0.1.0 recorded neither.
        patch.setattr(
            "autotrainer._adapters._estimator_search.EstimatorSearch._settings", lambda _: {}
        )
        first = tune("old")
    assert tune("old") == first


@pytest.mark.filterwarnings("error")
def test_n_jobs_is_set_only_where_it_has_an_effect():
    mine = type("Mine", (linear_model.LogisticRegression,), {})
    for estimator in (linear_model.LogisticRegression(), make_pipeline(StandardScaler(), mine())):
        autotrainer.train(autotrainer.prepare(estimator).fit(*WINE[0]), *WINE[0])
        assert [v for name, v in estimator.get_params().items() if "n_jobs" in name] == [None]
    assert autotrainer.prepare(lightgbm.LGBMClassifier(num_threads=1)).n_jobs is None
    assert autotrainer.prepare(linear_model.LogisticRegressionCV()).n_jobs >= 1
