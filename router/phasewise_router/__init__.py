"""The router: the OpenAI API, the queue, the choice of workers, and the timings."""
