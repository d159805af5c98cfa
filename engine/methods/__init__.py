"""The training methods. `engine/config/method_specs.py` names the class of each."""
