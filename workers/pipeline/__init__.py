"""The worker of a pipeline stage, which holds some of the model's layers. With one stage, none of this runs."""
