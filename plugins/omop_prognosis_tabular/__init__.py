"""Trees and regressions on any feature set, a general feature set, and an ensemble of a study's models."""

from omop_prognosis import hookimpl


@hookimpl
def register_feature_sets() -> dict[str, str]:
    return {"general": f"{__name__}.features:GeneralFeatures"}


@hookimpl
def register_models() -> dict[str, str]:
    return {
        "xgboost": f"{__name__}.trees:Xgboost",
        "xgboost-imputed": f"{__name__}.trees:XgboostImputed",
        "random-forest": f"{__name__}.trees:RandomForest",
        "lasso": f"{__name__}.regression:Lasso",
        "logistic": f"{__name__}.regression:Logistic",
        "cox": f"{__name__}.survival:Cox",
        "fine-gray": f"{__name__}.survival:FineGray",
        "ensemble": f"{__name__}.ensemble:Ensemble",
    }


@hookimpl
def register_defaults() -> dict[str, str]:
    return {"feature set": "general"}
