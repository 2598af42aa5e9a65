import perdure


@perdure.activity
async def greet(name: str) -> str:
    return f"Hello, {name}"


@perdure.workflow
async def hello(name: str) -> str:
    return await greet(name)
