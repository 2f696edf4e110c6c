//! A long-lived user of the library. Each line of input is a sandbox's name, a space and a script;
//! each line of output is that command's result or error as JSON. `scripts/soak` drives it.

use napbox::{Command, Fleet};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let fleet = Fleet::from_env()?;
    for line in std::io::stdin().lines() {
        let line = line?;
        let (name, script) = line.split_once(' ').ok_or("expected NAME SCRIPT")?;
        match async {
            fleet
                .sandbox(name)
                .await?
                .exec(Command::shell(script))
                .await
        }
        .await
        {
            Ok(output) => println!("{}", serde_json::to_string(&output)?),
            Err(error) => println!("{}", serde_json::to_string(&error)?),
        }
    }
    Ok(())
}
