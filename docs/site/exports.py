"""Makes the reference show the function `save`, and not the module `save.py` that defines it.

Griffe reads the source without running it, and where a package has both under one name, it picks the module.
"""

import griffe


class PreferFunctions(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        for name in map(str, pkg.exports or ()):
            try:
                target = pkg[name].final_target if pkg[name].is_alias else pkg[name]
            except griffe.AliasResolutionError:  # It is in a package that is loaded later.
                continue
            if target.is_module:
                pkg.set_member(name, griffe.Alias(name, target[name]))
