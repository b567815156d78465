"""What every override reads. They are never removed, as that crashes a thread that is in the op."""


class Settings:
    on = False
    defer = False


settings = Settings()
