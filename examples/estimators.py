"""Tunes a scikit-learn pipeline, XGBoost and LightGBM, on the cores that the job has."""

import lightgbm
import xgboost
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import autotrainer

x, x_val, y, y_val = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)

for estimator in (
    make_pipeline(StandardScaler(), SVC()),
    xgboost.XGBClassifier(),
    lightgbm.LGBMClassifier(verbose=-1),
):
    best, params, study = autotrainer.tune(
        estimator, (x, y), (x_val, y_val), trials=6, verbose=False
    )
    print(f"{type(best).__name__}: accuracy {study.best_value:.3f} with {params}")
