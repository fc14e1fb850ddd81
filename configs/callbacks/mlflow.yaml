# log settings and scalars to MLflow
mlflow:
  _target_: nlpexp.training.loggers.MLflowLogger
  tracking_uri: null # null: $MLFLOW_TRACKING_URI, or sqlite:///mlflow.db
  experiment_name: null # null: $MLFLOW_EXPERIMENT_NAME, or nlpexp
  run_name: null # null: the run directory's name
