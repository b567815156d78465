"""Whether the guards are on. The core has its own copy, which is what each op reads."""

from .._native import core


class Settings:
    on = False
    defer = False

    def change(self, *, on: bool, defer: bool = False) -> None:
        self.on, self.defer = on, defer
        core.set_guards(on, defer)


settings = Settings()
