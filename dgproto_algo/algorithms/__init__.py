"""The base class of algorithms, ProtoCollab and the baselines. None knows of files or the loop."""
