"""Finding a project's plug-ins. `lehr.plugin` is what their authors see.

`lookup` knows which files the user has named, runs them, and finds a plug-in in them. `source_hash` hashes the code
that a plug-in consists of. The plan writes that hash into the settings of whatever uses the plug-in, which is how an
edit reruns those stages and no others.
"""
