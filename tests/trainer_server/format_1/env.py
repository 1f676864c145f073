import os
from pydantic import BaseModel
from ng_core import Environment, tool

class Task(BaseModel):
    colour: str

class Say(Environment[Task]):
    async def verify(self, response):
        if os.path.exists("broken"):
            raise RuntimeError("the verifier has a bug")
        return response.final_text.strip() == self.task.colour

class Look(Say):
    @tool
    async def look(self): return self.task.colour
