"""Works through any number of pages, twenty at a time, in a history of bounded length."""

import asyncio

import perdure

PAGES_PER_RUN = 200


@perdure.activity
def count_words(page: int) -> int:
    return len(f"page {page} of the book".split())


@perdure.workflow
async def count_book(pages: int, first: int = 0, words: int = 0) -> int:
    at_once = asyncio.Semaphore(20)

    async def count(page: int) -> int:
        async with at_once:
            return await count_words(page)

    last = min(first + PAGES_PER_RUN, pages)
    words += sum(await asyncio.gather(*map(count, range(first, last))))
    if last < pages:
        perdure.continue_as_new(pages, last, words)
    return words
